"""Fingerprints: hashes of all that decides an episode but its seed. They are the keys of stored episodes.

In doubt, two things get different ones, and an episode is played again.
"""

import contextlib
import hashlib
import io
import json
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from typing_extensions import Self

from policyrunner.agents.agent import Agent
from policyrunner.agents.contract import Contract
from policyrunner.envs import calls
from policyrunner.envs.options import RunOptions
from policyrunner.envs.source import EnvSource
from policyrunner.envs.team import Player, Team
from policyrunner.evaluation.running import Job
from policyrunner.evaluation.versions import versions
from policyrunner.tensors.errors import FileError, warn

_WRITTEN = ".log"  # how the names of files end that an env writes to, and so changes
_loaded: dict[str, tuple[object, str | None]] = {}  # by module: its spec, which a reload replaces, and hash


@dataclass(frozen=True, eq=False)
class KnownEnv:
    """An env that has been made once. `code` holds a hash for each module that defines it or a wrapper."""

    source: EnvSource
    code: dict[str, str | None]
    digest: str

    @classmethod
    def of(cls, source: EnvSource, options: RunOptions) -> Self:
        """The digest covers the env's settings, its code, and the files that its arguments name."""
        named = [call for call in options.wrappers if isinstance(call, calls.WrapperCall)]
        with source.sample() as sample:
            names = {source.name.partition(":")[0], *(call.module for call in named), *_modules(sample)}
            spec = getattr(getattr(sample, "unwrapped", sample), "spec", None)
        registered = getattr(spec, "kwargs", None), source.step_limit  # an id can be registered anew
        code = {name: _code_hash(sys.modules[name]) for name in sorted(names & sys.modules.keys())}
        arguments = [options.env_kwargs, registered, [(call.args, call.kwargs) for call in named]]
        files = [_file_hash(text) for text in sorted(set(_texts(arguments))) if not text.endswith(_WRITTEN)]
        packages = {name: release for name, release in versions(code).items() if name != "python"}
        stepping = options.max_steps, options.reuse_envs, sorted(options.info_keys)
        made = source.describe() | ({"wrappers": source.training.wrappers} if source.training else {})
        if robot := source.robot_facts:  # its files count by what they hold, wherever they lie
            held = [
                file.data.settings() if isinstance(file.data, Contract) else file.data for file in robot.files
            ]
            made |= {
                "name": [replace(robot.body, name=""), robot.servos, held],
                "kwargs": {**options.env_kwargs, "settings": None},
            }
        return cls(source, code, digest(made, registered, stepping, packages, code, files))

    def check_code(self) -> None:
        """Refuse to play in a process that has other code than the one which took the fingerprint."""
        for name, wanted in self.code.items():
            # A script's own classes travel by value.
            if wanted and name != "__main__" and _code_hash(calls.import_module(name)) != wanted:
                raise FileError(
                    f"a worker has other code in the module {name} than the sweep began with; "
                    "give every machine the same files, and run it again"
                )


def job_digest(job: Job, env: KnownEnv) -> str:
    """Of a job that a program has made, whose env, arguments, wrappers and players may be any objects."""
    return digest(player_digest(job.agent), job.side, env.digest, _object_digest(job.source.recipe))


def player_digest(player: Player) -> object:
    """All about a player that decides its actions in a given env."""
    if isinstance(player, Team):
        return {name: player_digest(member) for name, member in player.agents.items()}
    if isinstance(player, Agent):
        return player.fingerprint, player.deterministic, player.backend
    return _object_digest((type(player).__name__, *player.recipe))


def _object_digest(value: object) -> str:
    """A function counts with all it holds, and the files that names. What cannot be pickled is unlike all."""
    pickler = _SteadyPickler(buffer := io.BytesIO())
    try:
        pickler.dump(value)
    except Exception:  # an object's own pickling may raise anything
        warn("an env, a wrapper or a player cannot be pickled, so its episodes are stored but never reused")
        return uuid.uuid4().hex
    code = {name: _code_hash(sys.modules[name]) for name in sorted(pickler.modules & sys.modules.keys())}
    # Code counts as above, and a script holds its own name.
    named = (text for text in sorted(pickler.texts) if not text.endswith((_WRITTEN, ".py")))
    return digest(hashlib.sha256(buffer.getvalue()).hexdigest(), code, *filter(None, map(_file_hash, named)))


class _SteadyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes the same bytes in every process, which are never loaded, and notes their modules and texts.

    cloudpickle itself gives a script's classes a random id, and its code a file name and line numbers.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.texts: set[str] = set()

    def persistent_id(self, value: object) -> None:
        """Unlike `reducer_override`, this is called with strings too."""
        if isinstance(value, str | PurePath):
            self.texts.add(str(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return tuple, ((value.co_code, value.co_consts, value.co_names),)
        if isinstance(value, type) and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            members = {name: member for name, member in vars(value).items() if name not in _OF_EVERY_CLASS}
            return list, ((value.__qualname__, value.__bases__),), members
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and value.__module__ != "__main__":
            self.modules.add(value.__module__)
        elif callable(inner := getattr(value, "__dict__", {}).get("__wrapped__")):
            return tuple, ((inner,),)  # a cached function pickles as its name alone
        return super().reducer_override(value)


_OF_EVERY_CLASS = ("__dict__", "__weakref__", "_abc_impl", "__slotnames__", "__firstlineno__")


def digest(*parts: Any) -> str:
    """A short hash of values, which is the same in every process."""
    return hashlib.sha256(json.dumps(_canonical(parts)).encode()).hexdigest()[:20]


def _canonical(value: Any) -> Any:
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, Mapping):
        return dict(sorted(((repr(key), _canonical(item)) for key, item in value.items()), key=str))
    if isinstance(value, set | frozenset):
        return sorted(map(_canonical, value), key=str)
    return list(map(_canonical, value)) if isinstance(value, list | tuple) else calls.shown(value)


def _modules(env: Any) -> Iterator[str]:
    """Where the classes of an env and of its wrappers are defined, base classes included."""
    while env is not None:
        defined = (kind.__module__ for kind in type(env).__mro__)
        yield from (name for name in defined if name.partition(".")[0] not in sys.stdlib_module_names)
        env = getattr(env, "__dict__", {}).get("env")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _code_hash(module: ModuleType) -> str | None:
    """The hash of a module's file as this process first saw it: an edit takes effect only with a reload."""
    name, now = module.__name__, _file_hash(getattr(module, "__file__", None) or "")
    if name not in _loaded or _loaded[name][0] is not module.__spec__:
        _loaded[name] = module.__spec__, now
    elif _loaded[name][1] != now:
        warn(f"the module {name} has changed since it was imported; to use the new code, restart Python")
    return _loaded[name][1]


def _file_hash(path: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(os.path.expanduser(path)):
            with open(os.path.expanduser(path), "rb") as file:
                found = hashlib.sha256()
                while block := file.read(2**20):
                    found.update(block)
                return found.hexdigest()
    return None
