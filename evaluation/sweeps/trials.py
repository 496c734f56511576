"""One model in one env: its files, their fingerprint, and what a worker needs to play it."""

import contextlib
import dataclasses
import hashlib
import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from policyrunner.agents.contract import Contract
from policyrunner.agents.contract_settings import ContractLike, read_overrides
from policyrunner.agents.normalization import Normalization
from policyrunner.agents.normalization_files import read_normalization
from policyrunner.envs.episodes import Episode
from policyrunner.envs.source import EnvSource
from policyrunner.evaluation.sweeps.plan import Env
from policyrunner.evaluation.sweeps.store import Entry
from policyrunner.evaluation.workers.job import Job, versions
from policyrunner.policies.limits import Limits
from policyrunner.policies.policy import Options, Policy
from policyrunner.policies.source import Source, read_source
from policyrunner.tensors.errors import PolicyRunnerWarning, UsageError


@dataclass(frozen=True, eq=False)
class Arena:
    """An env of the plan that has been made once, with a hash of all about it that decides an episode."""

    env: Env
    source: EnvSource
    versions: dict[str, str]
    digest: str

    @classmethod
    def of(cls, env: Env) -> Self:
        """Make the env. The hash also covers the code that defines it, and files that its arguments name."""
        source = EnvSource(env.id, env_kwargs=env.kwargs, wrappers=env.wrappers, atari=env.atari)
        with contextlib.closing(source.make()) as sample:
            modules = [type(getattr(sample, "unwrapped", sample)).__module__]
        modules += [text.partition(":")[0].strip() for text in (env.id, *env.wrappers)]
        files = [
            *(getattr(sys.modules.get(name), "__file__", None) for name in modules),
            *env.kwargs.values(),
        ]
        packages = {name: version for name, version in versions().items() if name != "python"}
        stepping = env.max_steps, env.reuse_envs, sorted(env.info_keys)
        return cls(
            env, source, packages, _digest(source.describe(), stepping, packages, [*map(_file_hash, files)])
        )


@dataclass(frozen=True, eq=False)
class Trial:
    """An entry, and where its files are. A sweep holds one of these for each entry, but never its model."""

    entry: Entry
    arena: Arena
    model: Path
    normalize: Path | None
    contract: ContractLike
    backend: str
    deterministic: bool

    def read(self) -> "Order":
        """Read the files as they are now."""
        model = dataclasses.replace(read_source(self.model, Limits.from_environment()), name=self.entry.model)
        normalization, overrides = read_normalization(self.normalize), read_overrides(self.contract)
        return Order(model, normalization, overrides, self.arena, self.backend, self.deterministic)


@dataclass(frozen=True, eq=False)
class Order:
    """The contents of a trial's files. It is cheap to make and send: the worker that plays it compiles it."""

    model: Source
    normalization: Normalization | None
    overrides: Contract
    arena: Arena
    backend: str
    deterministic: bool

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides an episode but its seed. Names and paths are no part of it."""
        statistics = self.normalization and self.normalization.sha256
        agent = self.model.sha256, statistics, self.overrides.settings(), self.backend, self.deterministic
        return _digest(agent, self.arena.digest)

    def build(self) -> Job:
        """Fit the model to the env, and compile it."""
        env = self.arena.env
        return Job.build(
            Policy(self.model, Options(self.backend)),
            self.arena.source,
            normalize=self.normalization,
            contract=self.overrides,
            deterministic=self.deterministic,
            max_steps=env.max_steps,
            reuse_envs=env.reuse_envs,
            info_keys=env.info_keys,
        )

    def play(self, seeds: Sequence[int]) -> Iterator[Episode]:
        """Play an episode for each seed in this process."""
        return self._job.play(seeds)

    @cached_property
    def _job(self) -> Job:
        here = versions()
        for name, wanted in self.arena.versions.items():
            # A simulator that this env does not use may be absent; llvmlite's absence changes "auto".
            if (found := here.get(name, "absent" if name == "llvmlite" else wanted)) != wanted:
                raise UsageError(f"{name} is {found} on a worker and {wanted} here; install the same on all")
        with warnings.catch_warnings(action="ignore", category=PolicyRunnerWarning):  # the check told them
            return self.build()


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:20]


def _file_hash(path: object) -> str | None:
    with contextlib.suppress(OSError):
        if isinstance(path, str) and os.path.isfile(os.path.expanduser(path)):
            with open(os.path.expanduser(path), "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None
