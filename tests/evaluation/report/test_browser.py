"""The page in Chromium. Leaving `opened` checks that no script failed and nothing was fetched."""

import shlex

import pytest

from policyrunner.evaluation.report import write_report
from tests.evaluation.report.databases import database
from tests.support.browser import OUTSIDE_THEIR_FRAMES, opened

MARKUP = '</script><img src=x onerror="alert(1)"> \' & {{ 7*7 }}'


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    provenance = {
        "model_path": f"/{MARKUP}.onnx",
        "normalized": False,
        "contract": {"reasons": {}},
        "deterministic": True,
        "backend": "onnxruntime+native",
        "env_settings": {"name": "Env-v0", "kwargs": {}, "wrappers": [], "atari": False},
        "env_ready_made": False,
        "max_steps": None,
    }
    shared = {"env": MARKUP, "method": MARKUP, "step": 10, "provenance": provenance}
    source = database(
        folder / "<b>.sqlite",
        (
            [1100, 900, 950],
            {**shared, "model": MARKUP, "run": "1", "episodes": 2, "rescore": 1, "notes": [MARKUP]},
        ),
        ([-20, -30], {**shared, "model": "low", "run": "2"}),
        (
            [90, 99],
            {**shared, "model": "middle", "run": "3", "provenance": provenance | {"model_path": None}},
        ),
        ([], {**shared, "model": "broken", "run": "4", "episodes": 2, "failure": MARKUP}),
    )
    with opened(write_report([source], folder / "report.html").path) as page:
        yield page


def test_markup_in_names_stays_text(page):
    assert page.locator("img, b").count() == 0
    assert page.locator("script").count() == 1
    for place in (
        "#env-1 h2",
        ".winner strong",
        ".leaderboard .name",
        ".methods .name",
        ".why",
        ".legend li",
    ):
        assert page.locator(place).first.text_content() == MARKUP
    assert page.locator("p.warn").text_content().endswith(MARKUP)
    assert page.locator(".winner strong").all_text_contents()[1:] == ["950", "1,000"]


def test_every_plot_is_drawn_inside_its_frame(page):
    assert page.locator(".chart").count() == 3
    assert page.locator("svg").evaluate_all(OUTSIDE_THEIR_FRAMES) == 0


def test_the_leaderboard_sorts_by_number_and_by_name(page):
    def after_clicking(heading):
        page.locator(".leaderboard").get_by_text(heading, exact=True).click()
        return page.locator(".leaderboard .name").all_text_contents()

    assert after_clicking("Mean") == [MARKUP, "middle", "low"]
    assert after_clicking("Mean") == ["low", "middle", MARKUP]
    assert after_clicking("Model") == ["middle", "low", MARKUP]
    after_clicking("Mean")


def test_any_seeds_command_can_be_copied(page):
    page.locator(".leaderboard tr", has_text="onerror").locator("button").click()
    assert page.locator("#replay-command").text_content().endswith("--seed 1")  # its worst
    page.fill("#replay-seed", "1; reboot")
    assert page.locator("#replay-copy").is_disabled()
    page.fill("#replay-seed", str(2**62 + 1))
    page.click("#replay-copy")
    page.locator("#replay-status", has_text="Copied").wait_for()
    options = f"--backend native --env Env-v0 --episodes 1 --seed {2**62 + 1}".split()
    words = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert words == ["policyrunner", "eval", f"/{MARKUP}.onnx", *options]
    page.get_by_text("Close").click()
    page.locator(".leaderboard tr", has_text="middle").locator("button").click()
    assert "No command can name this model" in page.locator("#replay-command").text_content()
    page.keyboard.press("Escape")


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
