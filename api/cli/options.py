"""What commands share: their arguments and flags, and how a function becomes a command."""

import functools
import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from typer import Argument, BadParameter, Option

from policyrunner.cli.output import Answer, Answers, show, stdout_to_stderr
from policyrunner.policies.support import startup

if TYPE_CHECKING:
    from policyrunner.envs.source import EnvSource
    from policyrunner.policies.policy import Policy

Shared: TypeAlias = dict[str, Any]  # keyword arguments of `evaluate` and its kin

# A model is text, since a Path would make hf:/OWNER of hf://OWNER.
MODELS = "an ONNX file, a trainer's checkpoint, an RL Zoo run folder, or hf://OWNER/REPO"
Model = Annotated[str, Argument(metavar="MODEL", help=f"The policy: {MODELS}.", show_default=False)]
PLAYERS = f"random, a function as module:name, {MODELS}"
Player = Annotated[str, Argument(metavar="MODEL", help=f"The policy: {PLAYERS}.", show_default=False)]
Env = Annotated[
    str | None,
    Option(
        "--env",
        metavar="ID",
        help="A gymnasium id, module:ID, envpool:ID, pettingzoo:ID, or a robot's MJCF file.",
        show_default="the one that a checkpoint declares",
    ),
]
Episodes = Annotated[int, Option("--episodes", "-n", metavar="N", min=1, help="How many episodes to play.")]
Backend = Annotated[
    str, Option("--backend", metavar="NAME", help="auto, numpy, onnxruntime, native, or a plug-in's name.")
]
NetworkSettings = Annotated[
    list[str] | None,
    Option("--set", metavar="network.KEY=VALUE", help="What a state dict cannot say. Repeatable."),
]
Backends = Annotated[
    list[str] | None,
    Option("--backend", metavar="NAME", help="A backend to run. Repeatable.", show_default="all installed"),
]


@dataclass
class _SharedFlags:
    """The flags for `RunOptions`. Each gives the option of its name, unless `_arguments` converts it."""

    seed: Annotated[int, Option(metavar="N", min=0, help="Episode i is reset with this seed plus i.")] = 0

    backend: Backend = "auto"
    normalize: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Observation statistics (.npz, .json, .pkl), in place of a checkpoint's."
        ),
    ] = None
    contract: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML contract; it overrides what it names.")
    ] = None
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="One setting of the contract or the network. Repeatable."),
    ] = None
    stochastic: Annotated[bool, Option("--stochastic", help="Sample actions; do not take the mode.")] = False

    env_kwargs: Annotated[
        list[str] | None, Option("--env-kwarg", metavar="K=V", help="An argument for the env. Repeatable.")
    ] = None
    wrappers: Annotated[
        list[str] | None,
        Option("--wrapper", metavar="'MODULE:CLASS(K=V)'", help="Wrap the env; literals only. Repeatable."),
    ] = None
    atari: Annotated[
        bool, Option("--atari", help="Standard Atari preprocessing: four grey 84×84 frames.")
    ] = False

    lanes: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Envs stepped for each batched decision.",
            show_default="up to 32; 1 for a function that may keep state",
        ),
    ] = None
    max_steps: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Cap on an episode.", show_default="the env's limit, else 108,000"),
    ] = None
    reuse_envs: Annotated[
        bool, Option("--reuse-envs", help="Keep each lane's env for its next episode; for costly envs.")
    ] = False
    info_keys: Annotated[
        list[str] | None,
        Option("--info", metavar="KEY", help="Keep this entry of each last step's info. Repeatable."),
    ] = None
    workers: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Processes.", show_default="the cores worth their start-up"),
    ] = None
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Play on this running Ray cluster: HOST:PORT or auto.")
    ] = None
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Report an episode that takes longer as hung.")
    ] = None


_FLAGS = inspect.signature(_SharedFlags).parameters
_Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
_JSON = inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Json)

CONTRACT = ("normalize", "contract", "settings")
AGENT = ("backend", *CONTRACT, "stochastic")
ENV = ("env_kwargs", "wrappers", "atari")
PLAYING = tuple(name for name in _FLAGS if name not in ("seed", *AGENT, *ENV))


def command(*names: str) -> Callable[[Callable[..., Answers]], Callable[..., None]]:
    """Make a command, with `--json`, of a function that yields its answer and goes on once that is printed.

    The flags in `names` take the place of its parameter `shared`, which receives them as `Shared`. A name
    that the function declares itself stays its own parameter, and only takes that place in the help.
    """

    def decorate(function: Callable[..., Answers]) -> Callable[..., None]:
        own = inspect.signature(function).parameters
        listed: list[inspect.Parameter] = []
        for name in own:
            if name == "shared":
                listed += [own.get(flag) or _FLAGS[flag] for flag in names]
            elif name not in names:
                listed.append(own[name])

        @functools.wraps(function)
        def run(as_json: bool, **values: Any) -> None:
            startup.preload("policyrunner.agents.agent")
            if names:
                values["shared"] = _arguments({name: values.pop(name) for name in names if name not in own})
            answers = function(**values)
            with stdout_to_stderr():
                answer = _first(answers)
            show(answer, as_json)
            next(answers, None)

        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*listed, _JSON)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _first(answers: Answers) -> Answer:
    """A command's answer. No exit code, least of all 0, is for an env or a plug-in to choose."""
    try:
        return next(answers)
    except SystemExit as stop:
        from policyrunner.envs.errors import EnvError, explain

        *_, place = traceback.extract_tb(stop.__traceback__)
        raise EnvError(f"{place.filename}, line {place.lineno}: {explain(stop)}") from stop


def _arguments(flags: dict[str, Any]) -> Shared:
    from policyrunner.envs.calls import parse_kwargs

    if "settings" in flags:
        flags["contract"] = [flags["contract"], *(flags.pop("settings") or ())]
    if "stochastic" in flags:
        flags["deterministic"] = not flags.pop("stochastic")
    if "env_kwargs" in flags:
        flags["env_kwargs"] = parse_kwargs(flags["env_kwargs"])
    if "info_keys" in flags:
        flags["info_keys"] = flags["info_keys"] or ()
    return flags


def read_policy(model: str, shared: Shared) -> "Policy":
    """A command's model, read ahead of the work so that its files are known."""
    from policyrunner.agents.acting.config import policy_for

    return policy_for(model, shared.get("backend"), shared["contract"])


def read_network(settings: list[str] | None) -> dict[str, Any]:
    """The `network=` of a command that drives no agent, and so has no other settings."""
    from policyrunner.agents.contract.settings import read_overrides

    stated = read_overrides(settings).settings()
    if other := next((key for key in stated if not key.startswith("network.")), None):
        raise BadParameter(f"only settings under `network.` apply here, not {other}", param_hint="--set")
    return {key.removeprefix("network."): value for key, value in stated.items()}


def input_files(shared: Shared, *policies: "Policy") -> list[Path]:
    """The policies' files and those that the flags name, which no output may replace."""
    named = [file for file in (shared["normalize"], *shared["contract"]) if isinstance(file, Path)]
    return [*(file for policy in policies for file in policy.files), *named]


def pop_source(policy: "Policy", env: str | None, shared: Shared) -> "EnvSource | None":
    """The env that the flags ask for, in a command that can do without. They are taken out of `shared`."""
    from policyrunner.envs.options import RunOptions
    from policyrunner.envs.training import source_for
    from policyrunner.envs.training.declared import declared_by

    options = RunOptions(contract=shared["contract"], **{name: shared.pop(name) for name in ENV})
    if env is None and options.changes_env and not declared_by(policy):
        raise BadParameter("--env-kwarg, --wrapper and --atari need it", param_hint="--env")
    return None if env is None and not options.changes_env else source_for(policy, env, options)
