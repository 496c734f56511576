"""`policyrunner pack`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from policyrunner.cli import options
from policyrunner.cli.output import show, stdout_to_stderr


def command(
    model: options.Model,
    output: Annotated[
        Path, Option("--out", "-o", metavar="FILE", help="The ONNX file to write.", show_default=False)
    ],
    env: options.OptionalEnv = None,
    env_kwargs: options.EnvKwargs = None,
    wrappers: options.Wrappers = None,
    normalize: options.Normalize = None,
    contract: options.ContractFile = None,
    settings: options.Settings = None,
    backend: options.Backend = "onnxruntime",
    as_json: options.Json = False,
) -> None:
    """Write one file that any ONNX runtime drives correctly: raw observations in, final actions out."""
    from policyrunner.agents.packing import pack
    from policyrunner.envs.source import EnvSource, parse_kwargs

    with stdout_to_stderr():
        source = (
            None
            if env is None
            else EnvSource(env, env_kwargs=parse_kwargs(env_kwargs or []), wrappers=wrappers)
        )
        packed = pack(
            model,
            source,
            output,
            backend=backend,
            normalize=normalize,
            contract=[contract, *(settings or [])],
        )
    show(packed, as_json)
