"""The commands that play many policies or conditions on shared seeds, and the report on them."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, BadParameter, Exit, Option

import policyrunner as pr
from policyrunner.cli import options
from policyrunner.cli.output import Answers, note

if TYPE_CHECKING:
    from policyrunner.evaluation.pages import Page

_Answer = TypeVar("_Answer")
_RESUMES = "interrupted; the finished episodes are stored, and the same command resumes"

Statistics = Annotated[
    list[str] | None,
    Option(
        "--normalize",
        metavar="FILE",
        help="Observation statistics: once for all, or once for each policy ('none' to skip).",
    ),
]
Side = Annotated[
    list[str] | None,
    Option(
        "--side",
        metavar="AGENT",
        help="In a game, an agent of the first side, or a pattern like 'red_*'. Repeatable.",
        show_default="the first of two",
    ),
]
Database = Annotated[
    Path | None, Option(metavar="FILE", help="Keep the episodes here, to resume from and to report on.")
]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained page.")]


def _levels(flag: str, help: str) -> Any:
    return Option(flag, metavar="A,B,...", help=f"{help} Repeatable.")


def _ask(
    question: Callable[..., _Answer],
    models: list[str],
    normalize: list[str] | None,
    html: Path | None,
    database: Path | None,
    shared: options.Shared,
) -> _Answer:
    """Call a study's function, once it is certain that its outputs replace none of its inputs."""
    from policyrunner.policies.support.files import check_output

    files = [None if file.lower() == "none" else file for file in normalize or ["none"]]
    inputs: list[str | Path] = [
        *models,
        *filter(None, files),
        *options.input_files(shared | {"normalize": None}),
    ]
    targets = [check_output(path, inputs).resolve() for path in (html, database) if path]
    if len(set(targets)) < len(targets):
        raise BadParameter("it names the same file as --database; give each its own", param_hint="--html")
    try:
        return question(normalize=files, database=database, **shared)
    except KeyboardInterrupt:
        note(_RESUMES if database else "interrupted; with --database FILE, the same command would resume")
        raise


def _write(answer: "Page", html: Path | None) -> None:
    if html:
        answer.to_html(html)
        note(f"wrote {html}")


@options.command("seed", *options.AGENT, *options.ENV, *options.PLAYING)
def compare_command(
    *,
    baseline: Annotated[str, Argument(metavar="BASELINE", help=f"The policy to beat: {options.PLAYERS}.")],
    candidates: Annotated[list[str], Argument(metavar="CANDIDATES", help="One or more others.")],
    env: options.Env = None,
    episodes: options.Episodes = 100,
    shared: options.Shared,
    normalize: Statistics = None,
    confidence: Annotated[
        float, Option(metavar="X", help="With which all the intervals hold together.")
    ] = 0.95,
    margin: Annotated[
        float | None,
        Option(metavar="X", help="A difference of mean returns under this counts as equivalent."),
    ] = None,
    opponent: Annotated[
        str | None, Option(metavar="MODEL", help="In a game, score one side against this policy.")
    ] = None,
    side: Side = None,
    fail_if_worse: Annotated[
        bool, Option("--fail-if-worse", help="Exit with 1 if a candidate's verdict is 'worse'.")
    ] = False,
    require_no_worse: Annotated[
        bool, Option("--require-no-worse", help="Exit with 1 unless a loss of --margin or more is ruled out.")
    ] = False,
    database: Database = None,
    html: Html = None,
) -> Answers:
    """Tell whether a candidate really beats the baseline, or is as good, on shared seeds."""
    if require_no_worse and margin is None:
        raise BadParameter(
            "it needs --margin X, the loss that you can accept", param_hint="--require-no-worse"
        )
    asked: dict[str, Any] = {
        "confidence": confidence,
        "margin": margin,
        "opponent": opponent,
        "side": side or None,
    }
    question = functools.partial(pr.compare, baseline, candidates, env, episodes, **asked)
    comparison = _ask(
        question, [baseline, *candidates, *filter(None, [opponent])], normalize, html, database, shared
    )
    yield comparison
    _write(comparison, html)
    if fail_if_worse and (worse := [each.name for each in comparison.candidates if each.verdict == "worse"]):
        note(f"failed: worse than the baseline: {', '.join(worse)}")
        raise Exit(1)
    if require_no_worse and (unsure := [each.name for each in comparison.candidates if not each.no_worse]):
        note(f"failed: a loss of {margin:g} or more is not ruled out for {', '.join(unsure)}")
        raise Exit(1)


@options.command("seed", *options.AGENT, *options.ENV, *options.PLAYING)
def robustness_command(
    *,
    models: Annotated[list[str], Argument(metavar="MODELS", help=f"One policy or more: {options.PLAYERS}.")],
    env: options.Env = None,
    episodes: options.Episodes = 20,
    noise: Annotated[
        list[str] | None, _levels("--noise", "On observations, in each feature's own spread.")
    ] = None,
    action_noise: Annotated[
        list[str] | None,
        _levels("--action-noise", "In halves of the range, or the chance of a random choice."),
    ] = None,
    delay: Annotated[list[str] | None, _levels("--delay", "Of observations, in steps.")] = None,
    vary: Annotated[
        list[str] | None, Option(metavar="K=A,B,...", help="Values for an argument of the env. Repeatable.")
    ] = None,
    hold: Annotated[
        list[str] | None, _levels("--hold", "Features to hold at their means, or 'each'.")
    ] = None,
    shared: options.Shared,
    normalize: Statistics = None,
    database: Database = None,
    html: Html = None,
) -> Answers:
    """Score a policy under noise, delays, other env arguments and stuck features, one at a time.

    If no change is named, all but --vary are tried at usual levels.
    """
    from policyrunner.envs.calls import parse_values

    asked: dict[str, Any] = {
        name: [level for text in texts for level in parse_values(text)]
        for name, texts in {"noise": noise, "action_noise": action_noise, "delay": delay}.items()
        if texts
    }
    if features := [name.strip() for text in hold or () for name in text.split(",")]:
        asked["hold"] = features == ["each"] or features
    for text in vary or ():
        name, equals, values = (part.strip() for part in text.partition("="))
        if not (equals and values and name.isidentifier()):
            raise BadParameter(f"expected K=A,B,..., such as g=8,10,12, not {text!r}", param_hint="--vary")
        asked.setdefault("vary", {}).setdefault(name, []).extend(parse_values(values))
    question = functools.partial(pr.robustness, models, env, episodes, **asked)
    yield (found := _ask(question, models, normalize, html, database, shared))
    _write(found, html)


@options.command("seed", *options.AGENT, "env_kwargs", "wrappers", *options.PLAYING)
def tournament_command(
    *,
    players: Annotated[
        list[str], Argument(metavar="PLAYERS", help="Two policies or more, each as MODEL or NAME=MODEL.")
    ],
    env: Annotated[str, Option("--env", metavar="ID", help="A game, as pettingzoo:ID or module:function.")],
    episodes: Annotated[
        int, Option("--episodes", "-n", metavar="N", min=1, help="Games of each pair from each seat.")
    ] = 100,
    side: Side = None,
    shared: options.Shared,
    normalize: Statistics = None,
    database: Database = None,
    html: Html = None,
) -> Answers:
    """Play every pair of policies in a game, from both seats, and rank them."""
    named: dict[str, str] = {}
    for text in players:
        name, _, model = text.partition("=")
        if not (name and model) or os.path.exists(text) or "/" in name:  # as in runs/lr=0.1/model.onnx
            name = model = text
        if name in named:
            raise BadParameter(
                f"{name} is listed twice; name one otherwise, as in other={model}", param_hint="PLAYERS"
            )
        named[name] = model
    question = functools.partial(pr.tournament, named, env, episodes, side=side or None)
    yield (found := _ask(question, list(named.values()), normalize, html, database, shared))
    _write(found, html)


@options.command("ray")
def sweep_command(
    *,
    plan: Annotated[Path, Argument(metavar="PLAN", help="The plan, as a TOML file.", show_default=False)],
    database: Annotated[
        Path | None,
        Option(metavar="FILE", help="Where episodes are stored.", show_default="the plan's, or PLAN.sqlite"),
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", min=1, help="Processes to play on.", show_default="every core")
    ] = None,
    shared: options.Shared,
) -> Answers:
    """Score many checkpoints in many envs. Run again, it plays only what is missing.

    Exits with 1 if some checkpoint could not be played to the end.
    """
    try:
        standings = pr.sweep(plan, database=database, workers=workers, **shared)
    except KeyboardInterrupt:
        note(_RESUMES)
        raise
    yield standings
    if standings.failures:
        raise Exit(1)


@options.command()
def report_command(
    sources: Annotated[
        list[Path], Argument(metavar="SOURCES", help="Databases, or result files.", show_default=False)
    ],
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
) -> Answers:
    """Write one self-contained HTML page from databases and result files."""
    from policyrunner.evaluation.report import write_report

    yield write_report(sources, out)
