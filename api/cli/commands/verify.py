"""`policyrunner verify`: do the backends, and the trainer, agree?"""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from policyrunner.cli import options
from policyrunner.cli.output import show, stdout_to_stderr


def command(
    model: options.Model,
    env: options.OptionalEnv = None,
    reference: Annotated[
        Path | None,
        Option(metavar="FILE.npz", help="Observations (obs) with the trainer's actions (action)."),
    ] = None,
    backends: options.Backends = None,
    samples: Annotated[int, Option(min=1, help="How many inputs to compare on.")] = 144,
    tolerance: Annotated[float, Option(help="The largest error that passes; relative above 1.")] = 1e-4,
    seed: options.Seed = 0,
    normalize: options.Normalize = None,
    contract: options.ContractFile = None,
    settings: options.Settings = None,
    env_kwargs: options.EnvKwargs = None,
    wrappers: options.Wrappers = None,
    atari: options.Atari = False,
    as_json: options.Json = False,
) -> None:
    """Check every backend against onnxruntime on the untouched file, and against the trainer's actions."""
    from policyrunner.envs.source import parse_kwargs
    from policyrunner.evaluation.verify import verify

    with stdout_to_stderr():
        found = verify(
            model,
            env,
            reference=reference,
            backends=backends,
            samples=samples,
            tolerance=tolerance,
            seed=seed,
            normalize=normalize,
            contract=[contract, *(settings or ())],
            env_kwargs=parse_kwargs(env_kwargs or ()),
            wrappers=wrappers,
            atari=atari,
        )
    show(found, as_json)
    if not found.ok:
        raise Exit(1)
