import itertools
import json
import re

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from policyrunner import Result
from policyrunner.envs.episodes import Episode
from policyrunner.evaluation.pages import charts
from policyrunner.evaluation.report import methods, write_report
from policyrunner.evaluation.report.boards import read_boards
from tests.evaluation.report.databases import database
from tests.support import cli


def boards_of(folder, *rows):
    return read_boards([database(folder / "db", *rows)])[0]


def t_interval(values):
    return pytest.approx(tuple(scipy.stats.ttest_1samp(values, 0).confidence_interval()))


def test_a_row_holds_the_statistics_of_its_episodes(tmp_path):
    values = [5.0, -20.0, 7.0, 1.0, 3.0, 9.0, 2.0, 4.0, 6.0, 8.0]
    (board,) = boards_of(tmp_path, ([0.0], {}), (values, {}))
    row, single = board.rows
    assert (row.mean, row.iqm, row.tail_mean) == pytest.approx(
        (2.5, scipy.stats.trim_mean(values, 0.25), -20)
    )
    assert (row.success_rate, row.length, row.worst_seed) == (0.9, 10, 1)
    assert row.interval == t_interval(values)
    assert single.interval is None


def test_runs_that_differ_widely_give_a_wide_interval_from_their_last_checkpoints(tmp_path):
    finals = [100.0, 300.0, 500.0, 700.0, 900.0]
    rows = [
        ([score - 1, score + 1] * 20, {"method": "ppo", "run": str(final), "step": step})
        for final in finals
        for step, score in ((1000, final), (200, 5000.0))
    ]
    (method,) = methods.over_runs(*boards_of(tmp_path, *rows))
    assert (method.runs, method.score.estimate, method.score.interval.unit) == (5, 500, "runs")
    assert method.score.interval == t_interval(finals)


def test_curves_interpolate_runs_that_saved_at_other_steps(tmp_path):
    points = [("a", 0, 0.0), ("a", 20, 20.0), ("a", 40, 99.0), ("b", 10, 30.0), ("b", 20, 40.0)]
    rows = [([score] * 2, {"method": "many", "run": run, "step": step}) for run, step, score in points]
    rows += [([1.0, 3.0], {"method": "one", "step": 5}), ([1.0], {"method": "stepless"})]
    many, one = methods.learning_curves(*boards_of(tmp_path, *rows)).series
    assert (many.name, many.note) == ("many", "over 2 runs")
    assert (many.x.tolist(), many.y.tolist()) == ([10, 20], [20, 30])
    assert tuple(many.bounds[0]) == t_interval([10, 30])
    assert (one.name, one.note, tuple(one.bounds[0])) == ("one", "over episodes", t_interval([1, 3]))


def test_methods_are_ranked_across_envs_on_normalised_scores(tmp_path):
    scores = {"a": {"x": [10, 20], "y": [-4, -3]}, "b": {"x": [15, 40], "y": [-1, 0]}, "partial": {"x": [1]}}
    rows = [
        (
            [value],
            {"method": method, "env": env, "run": str(run), "score_range": (0, 40) if env == "x" else None},
        )
        for method, envs in scores.items()
        for env, runs in envs.items()
        for run, value in enumerate(runs)
    ]
    found = methods.overall(boards_of(tmp_path, *rows))
    assert found.ranges == [("x", (0, 40), True), ("y", (-4, 0), False)]
    assert [(method.name, method.score.estimate) for method in found.methods] == [("b", 0.875), ("a", 0.25)]
    assert [mean.estimate for mean in found.means] == [(0.375 + 1 + 0.75 + 1) / 4, (0.25 + 0.5 + 0.25) / 4]
    assert found.beaten[1].estimate == (3 / 4 + 1) / 2
    profile = found.profile.series[0]
    assert profile.y.tolist() == [np.mean(np.array([0.25, 0.5, 0, 0.25]) > level) for level in profile.x]


def test_unfinished_entries_are_listed_but_neither_ranked_nor_crowned(tmp_path):
    rows = [
        ([1, 1, 7], {"episodes": 2, "rescore": 1}),
        ([0, 0], {}),
        ([99], {"episodes": 2}),
        ([], {"episodes": 2, "failure": "why"}),
    ]
    (board,), problems = read_boards([database(tmp_path / "db", *rows)])
    assert [row.mean for row in board.rows] == [1, 0]
    assert [(winner.candidates, winner.fresh.mean) for winner in board.winners] == [(2, 7)]
    assert [entry.failure[:32] for entry in problems] == ["unfinished, with 1 of 2 episodes", "why"]


def test_the_command_joins_results_and_databases_but_not_envs_with_other_settings(tmp_path):
    def result(name, value, **provenance):
        Result.from_episodes([Episode(0, value, 1, "truncated")], {"env": "env", **provenance}).save(
            tmp_path / name
        )
        return tmp_path / name

    sources = [database(tmp_path / "db", ([1, 2], {})), result("a.json", 5), result("b.csv", 6, max_steps=3)]
    Result.from_episodes([]).save(tmp_path / "empty.json")
    sources += [tmp_path / "empty.json", sources[0]]
    done = cli.run("report", *sources, "-o", tmp_path / "out.html", "--json")
    assert json.loads(done.out) == {"path": str(tmp_path / "out.html"), "entries": 3, "episodes": 4}
    boards, (problem,) = read_boards(sources)
    assert {board.name: [row.mean for row in board.rows] for board in boards} == {
        "env": [5, 1.5],
        "env (settings 2)": [6],
    }
    assert "no episodes" in problem.failure
    assert (tmp_path / "out.html").read_text(encoding="utf-8").count("Played with max_steps: 3<") == 1


def test_plans_that_use_the_same_names_are_not_pooled(tmp_path):
    def runs(folder, *scores):
        (tmp_path / folder).mkdir()
        rows = [([score], {"method": "ppo", "run": str(run)}) for run, score in enumerate(scores)]
        return database(tmp_path / folder / "db", *rows)

    (board,), _ = read_boards([runs("new", 10, 30), runs("old", 1, 3)])
    found = [(method.name, method.runs, method.score.estimate) for method in methods.over_runs(board)]
    assert found == [("ppo [new/db]", 2, 20), ("ppo [old/db]", 2, 2)]
    assert [row.entry.label for row in board.rows[1:3]] == ["model 0 [new/db]", "model 1 [old/db]"]


def test_result_files_are_told_apart_by_their_folders_and_joined_by_their_models(tmp_path):
    for name, env in itertools.product("ab", "xy"):
        (tmp_path / name).mkdir(exist_ok=True)
        provenance = {"model": "m.onnx", "model_path": f"/{name}/m.onnx", "env": env}
        result = Result.from_episodes([Episode(0, ord(name), 1, "capped")], provenance)
        result.save(tmp_path / name / f"{env}.json")
    boards, _ = read_boards(sorted(tmp_path.glob("*/*.json")))
    assert [row.entry.label for row in boards[0].rows] == ["m.onnx [b/x.json]", "m.onnx [a/x.json]"]
    assert [method.name for method in methods.overall(boards).methods] == ["/b/m.onnx", "/a/m.onnx"]


def test_the_page_shows_the_part_of_a_path_that_differs_and_the_rest_as_a_tooltip(tmp_path):
    rows = [
        ([run], {"model": f"/logs/{algo}/{run}.onnx", "method": method, "run": str(run), "step": step})
        for step, (algo, method) in enumerate(
            [("ppo", "/logs/ppo/{run}.onnx"), ("sac", "/logs/sac/{run}.onnx"), ("td3", "lr=1/3")]
        )
        for run in (1, 2)
    ]
    rows.append(([], {"model": "/logs/lost.onnx", "episodes": 1, "failure": "why"}))
    page = write_report([database(tmp_path / "db", *rows)], tmp_path / "out.html").path.read_text("utf-8")
    assert "/logs" not in re.sub(r"<title>.*?</title>|<[^>]*>", "", page)
    for name in ("ppo/1.onnx", "sac/{run}.onnx", "lost.onnx"):
        assert f'title="/logs/{name}">{name}</td>' in page
    assert 'title="/logs/ppo/2.onnx">ppo/2.onnx</strong>' in page
    assert 'title="lr=1/3">lr=1/3, over 2 runs</li>' in page


def test_runs_with_no_steps_in_common_are_drawn_without_a_band(tmp_path):
    rows = [([1.0], {"method": "m", "run": run, "step": step}) for run, step in [("a", 1), ("b", 2)]]
    (series,) = methods.learning_curves(*boards_of(tmp_path, *rows)).series
    assert (series.note, series.bounds, len(series.faint)) == ("2 runs with no steps in common", None, 1)


def test_winners_that_share_a_name_are_told_apart(tmp_path):
    sources = [database(tmp_path / name, ([1], {}), ([2], {})) for name in ("new", "old")]
    page = write_report(sources, tmp_path / "out.html").path.read_text("utf-8")
    assert re.findall(r">([^<]*)</strong></div>\n<div><span class=.warn", page) == [
        "model 1 [new]",
        "model 1 [old]",
    ]


def test_bad_sources_and_outputs_are_refused(tmp_path):
    source, out = database(tmp_path / "db", ([1], {})), tmp_path / "out.html"
    (tmp_path / "plan.toml").write_text("episodes = 3")
    (tmp_path / "blob").write_bytes(bytes(range(256)))
    for arguments, message in [
        ([source, "-o", source], "one of the inputs"),
        ([tmp_path / "lost.sqlite", "-o", out], "no such database or result file"),
        ([tmp_path / "plan.toml", "-o", out], "this is a plan"),
        ([tmp_path / "blob", "-o", out], "blob"),
    ]:
        done = cli.run("report", *arguments)
        assert (done.code, message in done.err) == (2, True), done.err
    assert sorted(file.name for file in tmp_path.iterdir()) == ["blob", "db", "plan.toml"]


def test_the_page_does_not_grow_with_the_episodes(tmp_path):
    sizes = [
        write_report(
            [database(tmp_path / f"{n}", (np.linspace(0, 1, n).tolist(), {}))], tmp_path / "out.html"
        )
        .path.stat()
        .st_size
        for n in (100, 5000)
    ]
    assert sizes[1] < sizes[0] * 1.02 < 30_000


@pytest.mark.parametrize("values", [[], [0.0], [500.0, 500.0], [1e-300, 2e-300], [-1e30, 1e30]])
def test_odd_returns_give_finite_coordinates(tmp_path, values):
    rows = [(values, {"method": "m", "run": run, "step": 0, "episodes": len(values) or 1}) for run in "ab"]
    page = write_report([database(tmp_path / "db", *rows)], tmp_path / "out.html").path.read_text("utf-8")
    assert not re.search(r"(?<![a-z])(nan|inf)(?![a-z])", page)


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=30))
def test_an_axis_holds_its_values_and_has_a_few_distinct_ticks(values):
    axis = charts.Scale.spanning([values], 0, 100)
    assert all(0 <= place <= 100 for place in axis.at(values))
    assert 2 <= len({label for _, label in axis.ticks()}) == len(axis.ticks()) <= 7


def test_a_histogram_shows_even_a_rare_failure():
    returns = np.r_[0.0, np.full(100_000, 500.0)]
    assert charts.histogram(returns, charts.strip([returns])) == "M2 20v-1M147 20v-20"


def test_the_command_says_what_it_wrote(tmp_path):
    done = cli.run("report", database(tmp_path / "db", ([1.0, 2.0, 3.0], {})), "-o", tmp_path / "r.html")
    assert done.out == f"wrote {tmp_path / 'r.html'} (entries: 1, episodes: 3)\n"


def test_an_axis_too_long_for_a_float_has_no_ticks():
    assert charts.Scale.spanning([[-1e308, 1e308]], 0, 100).ticks() == []


def test_a_lone_policy_is_not_normalised_against_a_made_up_reference(tmp_path):
    rows = [([score], {"method": "mine", "env": env}) for env, score in (("g=10", -167), ("g=20", -1139))]
    assert methods.overall(boards_of(tmp_path, *rows)) is None
    page = write_report([tmp_path / "db"], tmp_path / "page.html").path.read_text(encoding="utf-8")
    assert "Scores in g=10, g=20 are not normalised" in page
    (tmp_path / "db").unlink()
    ranged = [(returns, fields | {"score_range": (-1139, -167)}) for returns, fields in rows]
    assert methods.overall(boards_of(tmp_path, *ranged)).means[0].estimate == 0.5
