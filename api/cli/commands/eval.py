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
    lanes: options.Lanes = None,
    max_steps: options.MaxSteps = None,
    reuse_envs: options.ReuseEnvs = False,
    info_keys: Annotated[
        list[str] | None,
        typer.Option("--info", metavar="KEY", help="Keep this entry of each last step's info. Repeatable."),
    ] = None,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    min_return: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with 1 if the mean return is below this.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="Save the result as .json or .csv, even on Ctrl-C."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Score a policy in an env."""
    if min_return is not None and math.isnan(min_return):
        raise typer.BadParameter("expected a number", param_hint="--min-return")
    with stdout_to_stderr():
        from policyrunner.envs.source import parse_kwargs
        from policyrunner.evaluation.evaluate import evaluate
        from policyrunner.evaluation.result_files import check_destination
        from policyrunner.evaluation.workers.running import Interrupted

        if out:
            check_destination(out, filter(None, (model, normalize, contract)))
        try:
            result = evaluate(
                model,
                env,
                episodes,
                seed=seed,
                backend=backend,
                normalize=normalize,
                contract=[contract, *(settings or ())],
                deterministic=not stochastic,
                env_kwargs=parse_kwargs(env_kwargs or ()),
                wrappers=wrappers,
                lanes=lanes,
                max_steps=max_steps,
                reuse_envs=reuse_envs,
                info_keys=info_keys or (),
                workers=workers,
                timeout=timeout,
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
