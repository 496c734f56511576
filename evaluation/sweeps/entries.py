"""What each entry of a sweep plays: its env and its files, their fingerprint, and whether they fit."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from policyrunner.agents.contract import Contract
from policyrunner.agents.contract.settings import read_overrides
from policyrunner.agents.normalization.files import read_normalization
from policyrunner.envs.baselines import Baseline
from policyrunner.envs.episodes import Episode
from policyrunner.envs.options import RunOptions
from policyrunner.envs.training import source_beside, source_for
from policyrunner.envs.training.declared import declared_by
from policyrunner.envs.training.robots import is_robot, read_once
from policyrunner.envs.wrapper_check import is_wrapper_note
from policyrunner.evaluation.running import Job
from policyrunner.evaluation.studies.fingerprints import KnownEnv, digest, player_digest
from policyrunner.evaluation.studies.store import Entry
from policyrunner.evaluation.sweeps.plan import Env
from policyrunner.policies.limits import Limits
from policyrunner.policies.policy import LoadOptions, Policy
from policyrunner.policies.readers.facts import facts_in
from policyrunner.policies.readers.source import Source, read_source
from policyrunner.tensors.errors import FileError, PolicyRunnerError, diverting_warnings, warn

DECLARED = ""  # the id of an env that each checkpoint declares; no plan can state it
_MOST_WARNINGS = 10


@dataclass(frozen=True, eq=False)
class EnvVariants:
    """An env of a plan. It is made once for all that declare the same of it, or that declare nothing."""

    stated: Env
    _made: dict[str, KnownEnv] = field(default_factory=dict)

    @cached_property
    def _env(self) -> Any:
        return None if self.stated.id == DECLARED else read_once(self.stated.id)

    def for_model(self, model: Source | None, contract: Contract | None = None) -> KnownEnv:
        """The env inside a model's own wrappers, or a robot with that model's gains."""
        if is_robot(self._env):
            options = replace(self.stated.options, contract=contract)
            return KnownEnv.of(
                source_for(model and Policy(model, LoadOptions()), self._env, options), options
            )
        policy = declaring(model) if model else None
        if (key := repr(declared_by(policy))) not in self._made:
            options = self.stated.options
            self._made[key] = KnownEnv.of(source_for(policy, self._env, options), options)
        return self._made[key]

    def for_baseline(self, baseline: Baseline, host: "PlannedEntry | None") -> KnownEnv:
        """The env as the plan states it, unless it takes a model, that of `host`, to say what it is."""
        options, source = self.stated.options, None
        if host:
            model, contract = host.read_model()
            policy = Policy(model, LoadOptions())
            source = source_beside(baseline, policy, self._env, replace(options, contract=contract))
        return KnownEnv.of(source or source_for(baseline, self._env, options), options)


def declaring(model: Source) -> Policy | None:
    """A model as a policy, if it declares an env. Others are not imported for this."""
    facts = facts_in({entry.key: entry.value for entry in model.outline.metadata_props}, model.name)
    return Policy(model, LoadOptions()) if facts and facts.env else None


@dataclass(frozen=True, eq=False)
class PlannedEntry:
    """An entry, and where its files are. A sweep holds one for each entry, but never its model."""

    entry: Entry
    env: EnvVariants
    model: Path
    options: RunOptions
    baseline: Baseline | None = None  # in place of the model
    host: "PlannedEntry | None" = None  # the model from which a baseline takes its env

    def read_model(self) -> tuple[Source, Contract]:
        """The model and its settings as they are now."""
        contract = read_overrides(self.options.contract)
        model = read_source(self.model, Limits.from_environment(), contract.network)
        return replace(model, name=self.entry.model), contract

    def read(self) -> "LazyJob":
        """Read the files as they are now."""
        if self.baseline:
            options = replace(self.options, contract=read_overrides(self.options.contract))
            return LazyJob(self.baseline, self.env.for_baseline(self.baseline, self.host), options)
        (model, contract), statistics = self.read_model(), read_normalization(self.options.normalize)
        options = replace(self.options, normalize=statistics, contract=contract)
        return LazyJob(model, self.env.for_model(model, contract), options)

    def open(self) -> "LazyJob":
        """Read the files again, which must be as they were checked."""
        with diverting_warnings():  # the check has told them
            job = self.read()
        if job.fingerprint != self.entry.fingerprint:
            raise FileError(f"{self.entry.model}: its files changed during the sweep; run it again")
        return job


@dataclass(frozen=True, eq=False)
class LazyJob:
    """The contents of an entry's files, cheap to make and send: the worker that plays it compiles it."""

    model: Source | Baseline
    env: KnownEnv
    options: RunOptions

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides an episode but its seed. Names and paths are no part of it."""
        if isinstance(self.model, Baseline):
            return digest(player_digest(self.build().agent), self.env.digest)
        options, settings = self.options, cast(Contract, self.options.contract).settings()
        statistics = options.normalize and options.normalize.sha256
        agent = self.model.sha256, statistics, settings, options.backend, options.deterministic
        return digest(agent, self.env.digest)

    def build(self) -> Job:
        """Fit the model to the env, and compile it."""
        model = self.model
        policy = model if isinstance(model, Baseline) else Policy(model, LoadOptions(self.options.backend))
        return Job.build(policy, self.env.source, self.options)

    def play(self, seeds: Sequence[int]) -> Iterator[Episode]:
        """Play an episode for each seed in this process."""
        return self._job.play(seeds)

    @cached_property
    def _job(self) -> Job:
        with diverting_warnings():  # the check told them
            self.env.check_code()
            return self.build()


def check_entries(planned: Sequence[PlannedEntry], earlier: Sequence[Entry]) -> None:
    """Fingerprint each entry and see that it fits. What `earlier` ones settled is not compiled again."""
    known = {(entry.model, entry.fingerprint): entry for entry in earlier if entry.provenance}
    # What was seen of a wrapper belongs to the stored episodes, under whatever name they are now counted.
    seen = {entry.fingerprint: list(filter(is_wrapper_note, entry.notes)) for entry in earlier}
    for each in planned:
        try:
            env = _check_entry(each, known)
            changes = [*env.source.wrapper_check.changes, *seen.get(each.entry.fingerprint, ())]
            each.entry.notes = list(dict.fromkeys([*each.entry.notes, *changes]))
        except PolicyRunnerError as error:
            each.entry.fingerprint, each.entry.failure = None, str(error)
    for message in _remarks([each.entry for each in planned], earlier):
        warn(message)


def _check_entry(planned: PlannedEntry, known: Mapping[tuple[str, str | None], Entry]) -> KnownEnv:
    entry = planned.entry
    messages: list[str] = []
    with diverting_warnings(messages.append):
        lazy = planned.read()
        entry.fingerprint = lazy.fingerprint
        before = known.get((entry.model, entry.fingerprint))
        statistics = planned.options.normalize
        model = lazy.model.address or planned.model
        paths = {"model_path": str(model), "normalize_path": statistics and str(statistics)}
        if before and paths.items() <= before.provenance.items():
            entry.provenance, notes = before.provenance, before.notes
        else:
            job = lazy.build()
            entry.provenance, notes = job.provenance() | paths, job.notes()
    # Without the model's name, one remark serves for all the checkpoints that share it.
    entry.notes = list(dict.fromkeys([*(text.removeprefix(f"{entry.model}: ") for text in messages), *notes]))
    return lazy.env


def _remarks(entries: Sequence[Entry], earlier: Sequence[Entry]) -> Iterator[str]:
    def share(count: int) -> str:
        return f"{count:,} of {len(entries):,} entries"

    notes = Counter(note for entry in entries for note in entry.notes)
    for note, count in notes.most_common(_MOST_WARNINGS):
        flag = re.search(r"--(set|normalize|contract)\b", note)
        yield f"{share(count)}: {note}" + (f" (in a plan, `{flag[1]}` under [[models]])" if flag else "")
    if len(notes) > _MOST_WARNINGS:
        yield f"there are {len(notes) - _MOST_WARNINGS:,} more such notes; --json and the report list them"
    if unfit := [entry for entry in entries if entry.failure]:
        yield f"{share(len(unfit))} cannot be played, the first being {unfit[0].label} in {unfit[0].env}"
    old = {(entry.plan, entry.label, entry.env): entry.fingerprint for entry in earlier}
    changed = [
        entry
        for entry in entries
        if entry.fingerprint
        and old.get((entry.plan, entry.label, entry.env)) not in (None, entry.fingerprint)
    ]
    if changed:
        yield (
            f"{share(len(changed))}, such as {changed[0].label}, no longer have the model, statistics, "
            "contract, env or package versions of the last sweep, so its episodes do not count for them"
        )
