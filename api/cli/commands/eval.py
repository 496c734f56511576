"""`policyrunner eval`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from policyrunner.cli import options
from policyrunner.cli.output import note, show, stdout_to_stderr


def command(
    model: options.Model,
    env: options.Env,
    episodes: options.Episodes = 100,
    seed: options.Seed = 0,
    backend: options.Backend = "auto",
    normalize: options.Normalize = None,
    contract: options.ContractFile = None,
    settings: options.Settings = None,
    stochastic: options.Stochastic = False,
    env_kwargs: options.EnvKwargs = None,
    wrappers: options.Wrappers = None,
    atari: options.Atari = False,
    agents: Annotated[
        list[str] | None,
        typer.Option(
            "--agent",
            metavar="NAME=MODEL",
            help="In a PettingZoo env, another policy for an agent or a pattern like 'red_*'. Repeatable.",
        ),
    ] = None,
    lanes: options.Lanes = None,
    max_steps: options.MaxSteps = None,
    reuse_envs: options.ReuseEnvs = False,
    info_keys: Annotated[
        list[str] | None,
        typer.Option("--info", metavar="KEY", help="Keep this entry of each last step's info. Repeatable."),
    ] = None,
    workers: options.Workers = None,
    ray: options.Ray = None,
    timeout: options.Timeout = None,
    min_return: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with 1 if the mean return is below this.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="Save the result as .json or .csv, even on Ctrl-C."),
    ] = None,
    render: Annotated[bool, typer.Option("--render", help="Show the episodes in a window.")] = False,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Save episodes as .mp4 or .gif.")] = None,
    video_episodes: Annotated[
        list[str] | None,
        typer.Option(
            "--video-episode",
            metavar="WHICH",
            help="For --video: first, worst, median, best, all, or a seed. Repeatable.",
            show_default="first",
        ),
    ] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save trajectories as .npz, for verify --reference.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Score a policy in an env."""
    if min_return is not None and math.isnan(min_return):
        raise typer.BadParameter("expected a number", param_hint="--min-return")
    if video_episodes and not video:
        raise typer.BadParameter("it needs --video FILE", param_hint="--video-episode")
    with stdout_to_stderr():
        from policyrunner.envs.players import parse_policies
        from policyrunner.envs.source import parse_kwargs
        from policyrunner.evaluation.evaluate import evaluate
        from policyrunner.evaluation.result_files import check_destination
        from policyrunner.evaluation.workers.running import Interrupted

        if out:
            check_destination(out, filter(None, (model, normalize, contract)))
        try:
            result = evaluate(
                parse_policies(model, agents or ()),
                env,
                episodes,
                seed=seed,
                backend=backend,
                normalize=normalize,
                contract=[contract, *(settings or ())],
                deterministic=not stochastic,
                env_kwargs=parse_kwargs(env_kwargs or ()),
                wrappers=wrappers,
                atari=atari,
                lanes=lanes,
                max_steps=max_steps,
                reuse_envs=reuse_envs,
                info_keys=info_keys or (),
                workers=workers,
                ray=ray,
                timeout=timeout,
                render=render,
                video=video,
                video_episodes=video_episodes or "first",
                record=record,
            )
        except Interrupted as stop:
            if out and len(stop.result):
                stop.result.save(out)
                note(f"interrupted; the {len(stop.result):,} episodes that had finished are in {out}")
            raise
    try:
        if out:
            result.save(out)
    finally:
        show(result, as_json)  # a full disk must not cost the answer
    if min_return is not None and result.mean < min_return:
        note(f"failed: the mean return, {result.mean!r}, is below --min-return {min_return!r}")
        raise typer.Exit(1)
