"""The commands that score one policy by its episodes."""

import json
import math
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Exit, Option

import policyrunner as pr
from policyrunner.cli import options
from policyrunner.cli.output import Answers, note


@options.command("seed", *options.AGENT, *options.ENV, "agents", *options.PLAYING)
def eval_command(
    *,
    model: options.Player,
    env: options.Env = None,
    episodes: options.Episodes = 100,
    shared: options.Shared,
    agents: Annotated[
        list[str] | None,
        Option(
            "--agent",
            metavar="NAME=MODEL",
            help="In a PettingZoo env, another policy for an agent or a pattern like 'red_*'. Repeatable.",
        ),
    ] = None,
    min_return: Annotated[
        float | None, Option(metavar="X", help="Exit with 1 if the mean return is below this.")
    ] = None,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="Save the result as .json or .csv, even if interrupted."),
    ] = None,
    render: Annotated[bool, Option("--render", help="Show the episodes in a window.")] = False,
    video: Annotated[Path | None, Option(metavar="FILE", help="Save episodes as .mp4 or .gif.")] = None,
    video_episodes: Annotated[
        list[str] | None,
        Option(
            "--video-episode",
            metavar="WHICH",
            help="For --video: first, worst, median, best, all, or a seed. Repeatable.",
            show_default="first",
        ),
    ] = None,
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Save trajectories as .npz, for verify --reference.")
    ] = None,
    minari: Annotated[
        str | None,
        Option(metavar="ID", help="Save trajectories as a new Minari dataset, such as cartpole/expert-v0."),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        Option(
            "--record-output",
            metavar="NAME",
            help="For --record and --minari: an output of the model, such as value, or all. Repeatable.",
        ),
    ] = None,
) -> Answers:
    """Score a policy in an env."""
    if min_return is not None and math.isnan(min_return):
        raise BadParameter("expected a number", param_hint="--min-return")
    if video_episodes and not video:
        raise BadParameter("it needs --video FILE", param_hint="--video-episode")
    if outputs and not record and minari is None:
        raise BadParameter("it needs --record FILE or --minari ID", param_hint="--record-output")
    from policyrunner.envs.players import load_each, parse_policies
    from policyrunner.evaluation.result import is_constant_sum
    from policyrunner.evaluation.result_files import check_destination
    from policyrunner.evaluation.running import Interrupted

    paths = parse_policies(model, agents or ())
    read = load_each(list(paths.values()), shared.get("backend"), shared["contract"])
    team = {name: policy for name, (policy, _) in zip(paths, read, strict=True)}
    if out:
        check_destination(out, options.input_files(shared, *team.values()))
    try:
        result = pr.evaluate(
            team if agents else team["*"],
            env,
            episodes,
            **shared,
            render=render,
            video=video,
            video_episodes=video_episodes or "first",
            record=record,
            minari=minari,
            outputs="all" in (outputs or ()) or outputs,
        )
    except Interrupted as stop:
        if out and len(stop.result):
            stop.result.save(out)
            note(f"interrupted; the {len(stop.result):,} episodes that had finished are in {out}")
        if minari and len(stop.result):
            note(f"interrupted; the episodes that had finished are in the Minari dataset {minari}")
        raise
    try:
        if out:
            result.save(out)
    finally:
        yield result  # a full disk must not cost the answer
    if min_return is not None and len(result) > 1 and is_constant_sum([result]):
        note(
            "warning: --min-return tests the sum over the agents, which is the same in every episode; to "
            "test one side, use compare with --opponent and --fail-if-worse"
        )
    if min_return is not None and result.mean < min_return:
        note(f"failed: the mean return, {result.mean!r}, is below --min-return {min_return!r}")
        raise Exit(1)


@options.command("seed", *options.AGENT, *options.ENV, "lanes", "max_steps", "workers")
def diagnose_command(
    *,
    model: options.Model,
    env: options.Env = None,
    episodes: options.Episodes = 20,
    shared: options.Shared,
    write_statistics: Annotated[
        Path | None,
        Option(metavar="FILE.json", help="Save the estimated statistics, for use with --normalize."),
    ] = None,
) -> Answers:
    """Find out why a policy scores worse than in training."""
    if write_statistics and write_statistics.suffix.lower() != ".json":
        raise BadParameter("give a name that ends in .json", param_hint="--write-statistics")
    from policyrunner.policies.support.files import check_output, write_file

    policy = options.read_policy(model, shared)
    if write_statistics:
        check_output(write_statistics, options.input_files(shared, policy))
    diagnosis = pr.diagnose(policy, env, episodes, **shared)
    yield diagnosis
    if write_statistics and diagnosis.estimated_statistics:
        write_file(write_statistics, json.dumps(diagnosis.estimated_statistics) + "\n")
        note(f"wrote {write_statistics}")
    elif write_statistics:
        note(f"warning: no statistics could be estimated, so {write_statistics} was not written")
