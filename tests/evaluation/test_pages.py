"""Answers as pages, in a report and in a notebook, in Chromium."""

import pytest

import policyrunner as pr
from policyrunner.evaluation.report import write_report
from tests.evaluation.games import HANDS, Hands, hand
from tests.evaluation.sweeps.plans import checkpoint, write_plan
from tests.evaluation.toys import Echo, echo, saved
from tests.support.browser import OUTSIDE_THEIR_FRAMES, opened

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")
MARKUP = "<img src=x onerror=alert(1)> ' & {{ 7*7 }}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def answers(folder):
    odd, plain = saved(echo(), folder / f"{MARKUP}.onnx"), saved(echo(0.5), folder / "plain.onnx")
    options = {"episodes": 8, "backend": "numpy", "database": folder / "db"}
    changes = {
        "noise": [0.5, 0, 0.1],
        "delay": 1,
        "hold": True,
        "vary": {"trouble": [MARKUP], "gain": [1, 2]},
    }
    pr.robustness(plain, Echo, env_kwargs={"trouble_seed": -1}, noise=[0, 0.1], **options)
    checkpoint(folder / "swept" / f"{MARKUP}.onnx", 1), checkpoint(folder / "swept" / "b.onnx", 0)
    return {
        "robustness": pr.robustness(odd, Echo, env_kwargs={"trouble_seed": -1}, **changes, **options),
        "tournament": pr.tournament(
            dict(zip([MARKUP, "paper", "scissors"], map(hand, HANDS), strict=True)), Hands, **options
        ),
        "comparison": pr.compare(plain, odd, Echo, margin=0.1, **options),
        "result": pr.evaluate(odd, Echo, 8, backend="numpy"),
        "standings": pr.sweep(write_plan(folder / "swept")),
        "inspection": pr.inspect(odd),
    }


def check(page):
    assert page.locator("img").count() == 0
    assert MARKUP in page.locator("body").inner_text()
    assert page.locator("svg").evaluate_all(OUTSIDE_THEIR_FRAMES) == 0
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_report_draws_a_curve_for_each_policy_and_shows_every_study(answers, folder):
    with opened(write_report([folder / "db"], folder / "report.html").path) as page:
        assert page.locator("figure h3").all_text_contents() == [
            "Observation noise",
            "Delay",
            "The env's gain",
        ]
        noise = page.locator("figure").first
        assert len(noise.locator(".legend li").all()) == 2
        line = noise.locator("g", has_text="onerror").locator(".dots").get_attribute("d")
        x, y = zip(*(map(float, dot.split(",")) for dot in line[1:-2].split("h0M")), strict=True)
        assert (len(x), list(x), list(y)) == (3, sorted(x), sorted(y))  # more noise: to the right, and lower
        assert page.locator(".cross tbody tr").first.locator("strong").all_text_contents() == ["0%", "100%"]
        assert page.get_by_text("A cycle, which no ranking can show").count() == 1
        assert page.locator(".comparison .good").text_content() == "better"
        assert page.locator("#overall, .leaderboard").count() == 0
        page.locator(".ratings").get_by_text("Player").click()
        assert page.locator(".ratings .name").all_text_contents() == ["scissors", "paper", MARKUP]
        check(page)


def test_an_answer_makes_a_page_of_its_own(answers, folder):
    answers["robustness"].to_html(folder / "own.html")
    with opened(folder / "own.html") as page:
        assert page.title() == "Robustness in tests.evaluation.toys:Echo"
        levels = ["0.5", "0", "0.1", "1", "0", MARKUP, "1", "2"]
        assert page.locator(".conditions .level").all_text_contents() == levels
        check(page)


def test_in_a_notebook_each_is_styled_and_leaves_the_rest_as_it_was(answers, folder):
    notebook = folder / "notebook.html"
    notebook.write_text("<!doctype html><h2>Mine</h2><table><tr><td>mine</table>", encoding="utf-8")
    style = "cell => ['color', 'fontSize', 'padding', 'borderTop'].map(x => getComputedStyle(cell)[x])"
    with opened(notebook) as page:
        before = page.locator("h2, td").evaluate_all(f"cells => cells.map({style})")
        for answer in answers.values():
            page.evaluate("html => document.body.insertAdjacentHTML('beforeend', html)", answer._repr_html_())
            shown = page.locator(".policyrunner").last
            assert MARKUP in shown.inner_text()
            assert shown.evaluate("part => getComputedStyle(part).backgroundColor") == "rgb(245, 246, 248)"
        assert (
            page.locator("body > h2, body > table td").evaluate_all(f"cells => cells.map({style})") == before
        )
        assert page.locator("script, button:visible").count() == 0
        check(page)


@pytest.mark.parametrize(("theme", "system"), [("dark", "light"), ("light", "dark")])
def test_a_notebooks_theme_is_followed_and_its_stripes_are_not(theme, system, answers, folder):
    (notebook := folder / f"{theme}.html").write_text(
        "<!doctype html><style>.output tbody tr:nth-child(odd) { background: red }"
        ".output:not(.markdown) td { text-align: right }</style>"
        f"<body data-jp-theme-light={str(theme == 'light').lower()}>"
        f"<div class=output>{answers['comparison']._repr_html_()}</div>",
        encoding="utf-8",
    )
    with opened(notebook, color_scheme=system) as page:
        cell, row = page.locator(".name").first, page.locator("tbody tr").first
        shown = [
            part.evaluate("(part, name) => getComputedStyle(part)[name]", name)
            for part, name in ((cell, "color"), (cell, "textAlign"), (row, "backgroundColor"))
        ]
    ink = {"light": "rgb(27, 31, 39)", "dark": "rgb(229, 232, 238)"}[theme]
    assert shown == [ink, "left", "rgba(0, 0, 0, 0)"]


def test_a_result_with_no_episode_or_one_still_shows():
    assert "none" in pr.Result.from_episodes([])._repr_html_()
    assert "unknown" in pr.compare(echo(), echo(0), Echo, 1, backend="numpy")._repr_html_()
    assert "unknown" in pr.robustness(echo(), Echo, 1, delay=1, backend="numpy")._repr_html_()
    assert "unknown" in pr.tournament([hand("rock"), hand("paper")], Hands, 1, backend="numpy")._repr_html_()
