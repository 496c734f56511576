"""`policyrunner compare`."""

from pathlib import Path
from typing import Annotated

import typer

from policyrunner.cli import options
from policyrunner.cli.output import note, show, stdout_to_stderr


def command(
    baseline: Annotated[Path, typer.Argument(metavar="BASELINE", help="The policy to beat.")],
    candidates: Annotated[list[Path], typer.Argument(metavar="CANDIDATE...", help="One or more others.")],
    env: options.Env,
    episodes: options.Episodes = 100,
    seed: options.Seed = 0,
    backend: options.Backend = "auto",
    normalize: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="Observation statistics: once for all, or once for each policy ('none' to skip).",
        ),
    ] = None,
    contract: options.ContractFile = None,
    settings: options.Settings = None,
    stochastic: options.Stochastic = False,
    env_kwargs: options.EnvKwargs = None,
    wrappers: options.Wrappers = None,
    atari: options.Atari = False,
    lanes: options.Lanes = None,
    max_steps: options.MaxSteps = None,
    reuse_envs: options.ReuseEnvs = False,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    confidence: Annotated[float, typer.Option(help="With which all the intervals hold together.")] = 0.95,
    fail_if_worse: Annotated[
        bool, typer.Option("--fail-if-worse", help="Exit with 1 if a candidate's verdict is 'worse'.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Tell whether a candidate really beats the baseline, on shared seeds."""
    with stdout_to_stderr():
        from policyrunner.envs.source import parse_kwargs
        from policyrunner.evaluation.compare import compare

        comparison = compare(
            baseline,
            candidates,
            env,
            episodes,
            seed=seed,
            confidence=confidence,
            backend=backend,
            normalize=[None if file.lower() == "none" else file for file in normalize or ["none"]],
            contract=[contract, *(settings or ())],
            deterministic=not stochastic,
            env_kwargs=parse_kwargs(env_kwargs),
            wrappers=wrappers,
            atari=atari,
            lanes=lanes,
            max_steps=max_steps,
            reuse_envs=reuse_envs,
            workers=workers,
            timeout=timeout,
        )
    show(comparison, as_json)
    if fail_if_worse and (worse := [each.name for each in comparison.candidates if each.verdict == "worse"]):
        note(f"failed: worse than the baseline: {', '.join(worse)}")
        raise typer.Exit(1)
