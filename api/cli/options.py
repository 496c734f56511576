"""The arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

if TYPE_CHECKING:
    from policyrunner.envs.source import EnvSource

Model = Annotated[Path, Argument(metavar="MODEL", help="The policy, as an ONNX file.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]

_ENV = Option("--env", metavar="ID", help="A gymnasium id, module:ID or envpool:ID.", show_default=False)
Env = Annotated[str, _ENV]
OptionalEnv = Annotated[str | None, _ENV]
EnvKwargs = Annotated[
    list[str] | None, Option("--env-kwarg", metavar="K=V", help="An argument for the env. Repeatable.")
]
Wrappers = Annotated[
    list[str] | None,
    Option("--wrapper", metavar="'MODULE:CLASS(K=V)'", help="Wrap the env; literals only. Repeatable."),
]
Atari = Annotated[bool, Option("--atari", help="Standard Atari preprocessing: four grey 84×84 frames.")]

Backend = Annotated[str, Option("--backend", help="auto, numpy, onnxruntime, native, or a plug-in's name.")]
Backends = Annotated[
    list[str] | None,
    Option("--backend", metavar="NAME", help="A backend to run. Repeatable.", show_default="all installed"),
]
Normalize = Annotated[
    Path | None, Option("--normalize", metavar="FILE", help="Observation statistics: .npz, .json or .pkl.")
]
ContractFile = Annotated[
    Path | None, Option("--contract", metavar="FILE", help="A TOML contract; it overrides what it names.")
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override one contract setting. Repeatable.")
]
Stochastic = Annotated[bool, Option("--stochastic", help="Sample actions instead of taking the mode.")]

Seed = Annotated[int, Option("--seed", min=0, help="Episode i is reset with this seed plus i.")]
Episodes = Annotated[int, Option("--episodes", "-n", min=1, help="How many episodes to play.")]
Lanes = Annotated[
    int | None,
    Option("--lanes", min=1, help="Envs stepped for each batched decision.", show_default="up to 32"),
]
Workers = Annotated[
    int | None, Option("--workers", min=1, help="Processes.", show_default="the cores worth their start-up")
]
MaxSteps = Annotated[
    int | None,
    Option("--max-steps", min=1, help="Cap on an episode.", show_default="the env's limit, else 108,000"),
]
ReuseEnvs = Annotated[
    bool, Option("--reuse-envs", help="Keep each lane's env for its next episode; for costly envs.")
]
Timeout = Annotated[
    float | None, Option("--timeout", metavar="SECONDS", help="Report an episode that takes longer as hung.")
]
Ray = Annotated[
    str | None,
    Option("--ray", metavar="ADDRESS", help="Play on this running Ray cluster: HOST:PORT or auto."),
]


def optional_source(
    env: str | None, env_kwargs: list[str] | None, wrappers: list[str] | None, atari: bool
) -> "EnvSource | None":
    """The env of a command that can do without one."""
    from policyrunner.envs.source import EnvSource, parse_kwargs

    if env is not None:
        return EnvSource(env, env_kwargs=parse_kwargs(env_kwargs), wrappers=wrappers, atari=atari)
    if env_kwargs or wrappers or atari:
        raise BadParameter("--env-kwarg, --wrapper and --atari need it", param_hint="--env")
    return None
