"""The command that plays an episode again, from a result's provenance."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from policyrunner.agents.contract import Reason
from policyrunner.agents.contract.draft import BY_USER
from policyrunner.agents.contract.settings import read_overrides
from policyrunner.policies.backends.registry import GENERAL
from policyrunner.tensors.errors import PolicyRunnerError

_ONLY_IN_PYTHON = re.compile(r"__main__|<lambda>|<locals>|<[\w.]+ object")
_OF_MASKS = re.compile(r"mask\.(use|key)=")  # the only settings that apply to a baseline


class _PlayedBy(msgspec.Struct):
    """What a command needs of an agent's provenance, which is free-form in a file."""

    model_path: str
    normalized: bool
    contract: dict[str, Any]
    deterministic: bool
    backend: str
    normalize_path: str | None = None
    normalize_declared: bool = False


class _Baseline(msgspec.Struct):
    model_path: str
    settings: dict[str, bool | str]


class _PlayedIn(msgspec.Struct):
    name: str
    kwargs: dict[str, Any]
    wrappers: list[str]
    atari: bool


class _Declared(msgspec.Struct):
    replaced: bool
    given_kwargs: dict[str, Any]


class _NoCommand(Exception):
    """What was played cannot be said on a command line."""


def replay_command(provenance: Mapping[str, Any]) -> str | None:
    """An `eval` command for a POSIX shell, lacking only `--episodes` and `--seed`.

    There is none if a model, a function, statistics or the env existed only in some program's memory.
    """
    try:
        env = list(_env_arguments(provenance))
        arguments = ["policyrunner", "eval", *_player_arguments(provenance), *env]
        return None if any(map(_ONLY_IN_PYTHON.search, env)) else " ".join(map(_quoted, arguments))
    except (_NoCommand, msgspec.ValidationError, PolicyRunnerError, UnicodeEncodeError):
        return None


def _player_arguments(provenance: Mapping[str, Any]) -> list[str]:
    team = msgspec.convert(provenance.get("agents") or {"": provenance}, dict[str, dict[str, Any]])
    arguments = {name: list(_member_arguments(member)) for name, member in team.items()}
    driven = [arguments[name] for name, member in team.items() if "baseline" not in member]
    (_, *options), *others = driven or arguments.values()
    masking = {tuple(sorted(filter(_OF_MASKS.match, own[1:]))) for own in arguments.values()}
    if any(theirs[1:] != options for theirs in others) or len(masking) > 1:
        raise _NoCommand("a command gives all agents the same options")
    if not driven and provenance.get("env_declared"):
        raise _NoCommand("the env came from a model that does not play")
    model = next(iter(arguments.values()))[0]
    named = [f"--agent={name}={own[0]}" for name, own in arguments.items() if own[0] != model]
    return [model, *named, *options]


def _member_arguments(member: Mapping[str, Any]) -> Iterator[str]:
    if "baseline" not in member:
        yield from _agent_arguments(msgspec.convert(member, _PlayedBy))
        return
    baseline = msgspec.convert(member, _Baseline)
    yield _path(baseline.model_path)
    for key, value in baseline.settings.items():
        yield from _setting(key, value)


def _setting(key: str, value: Any) -> tuple[str, str]:
    bare = isinstance(value, str) and value.isidentifier() and value.lower() != "null"
    return "--set", f"{key}={value if bare else json.dumps(value, ensure_ascii=False)}"


def _agent_arguments(agent: _PlayedBy) -> Iterator[str]:
    yield _path(agent.model_path)
    if agent.normalized and not agent.normalize_declared:
        yield from ("--normalize", _path(agent.normalize_path))
    # The settings themselves, and not the file that held them, which may have changed since.
    reasons = msgspec.convert(agent.contract.get("reasons"), dict[str, Reason])
    if by_user := {key for key, why in reasons.items() if why.text == BY_USER}:
        for key, value in read_overrides(agent.contract).settings().items():
            if key in by_user:
                yield from _setting(key, value)
    if not agent.deterministic:
        yield "--stochastic"
    # Of several backends, the one that takes what it can; the general ones follow by themselves.
    yield from ("--backend", min(agent.backend.split("+"), key=GENERAL.__contains__))


def _env_arguments(provenance: Mapping[str, Any]) -> Iterator[str]:
    env = msgspec.convert(provenance.get("env_settings"), _PlayedIn)
    if provenance.get("env_ready_made", True) or "(" in env.name:
        raise _NoCommand("no id names a ready env, or a function with some of its arguments")
    declared = msgspec.convert(provenance.get("env_declared"), _Declared | None)
    if declared and not declared.replaced:
        env.kwargs = declared.given_kwargs
    else:
        yield from ("--env", env.name)
    for key, value in env.kwargs.items():
        yield from ("--env-kwarg", f"{key}={value!r}")
    for wrapper in env.wrappers:
        yield from ("--wrapper", wrapper)
    if env.atari:
        yield "--atari"
    if provenance.get("max_steps"):
        yield from ("--max-steps", str(provenance["max_steps"]))


def _path(path: str | None) -> str:
    if path is None:
        raise _NoCommand("the statistics were in no file")
    return f"./{path}" if path.startswith("-") else path


def _quoted(argument: str) -> str:
    """One word of a shell. Control characters are spelt out, so that none acts on being pasted."""
    if argument.isprintable():
        return shlex.quote(argument)
    spelt = (
        character
        if character.isprintable() and character not in "\\'"
        else "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))
        for character in argument
    )
    return f"$'{''.join(spelt)}'"
