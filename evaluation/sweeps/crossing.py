"""From a plan to its entries: every model in every env under every set of options."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from policyrunner.agents.contract.settings import read_overrides
from policyrunner.agents.normalization.files import read_normalization
from policyrunner.envs.baselines import Baseline
from policyrunner.envs.training.declared import Declared, declared_by
from policyrunner.envs.training.robots import is_robot
from policyrunner.evaluation.studies.store import Entry
from policyrunner.evaluation.sweeps import patterns
from policyrunner.evaluation.sweeps.entries import DECLARED, EnvVariants, PlannedEntry, declaring
from policyrunner.evaluation.sweeps.patterns import Match
from policyrunner.evaluation.sweeps.plan import Env, Models, Plan, PlanError
from policyrunner.policies.backends.registry import choose
from policyrunner.policies.limits import Limits
from policyrunner.policies.readers.facts import Step
from policyrunner.policies.readers.source import read_source
from policyrunner.tensors.errors import PolicyRunnerError, UsageError, did_you_mean, diverting_warnings, warn

_UNKNOWN = "an unknown env"


def cross(plan: Plan, file: Path, name: str) -> list[PlannedEntry]:
    """The entries of the plan in `file`, which they call `name`.

    Every env is made and every shared file is read, and all faults are raised together. What is wrong with
    a single checkpoint is no fault of the plan, and is left for later.
    """
    crossing = _Crossing(plan, file.absolute().parent, name)
    crossing.make_envs()
    for backend in plan.options.backend:
        with crossing.at("options.backend"):
            choose(backend)
    found = [
        each for i, models in enumerate(plan.models) for each in crossing.entries(models, f"models[{i}]")
    ]
    found += crossing.baseline_entries(found)
    planned = list({_identity(each): each for each in found}.values())  # patterns may overlap
    crossing.tell_apart([each.entry for each in planned])
    if crossing.problems:
        raise PlanError(file, crossing.problems)
    return planned


def _identity(planned: PlannedEntry) -> tuple[object, ...]:
    entry = planned.entry
    labels = entry.model, entry.env, entry.options, entry.method, entry.run, entry.step
    return *labels, planned.options.normalize, repr(planned.options.contract)


class _Crossing:
    def __init__(self, plan: Plan, folder: Path, name: str) -> None:
        self.plan, self.folder, self.name = plan, folder, name
        self.labels = [env.label for env in plan.envs]
        self.envs: dict[str, EnvVariants] = {}
        self.unmade: dict[str, str] = {}  # by label, the problem of each env that cannot be made as it is
        self.own_envs: dict[str, EnvVariants] = {}  # those that checkpoints declare, where a plan names none
        self.baselines: list[tuple[Models, Match, str]] = []  # they wait for the models, with their places
        self.problems: list[str] = []

    @contextlib.contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Note an error as a problem at this place of the plan, and go on."""
        try:
            yield
        except PolicyRunnerError as error:
            self.problems.append(f"{place}: {error}")

    def make_envs(self) -> None:
        for i, env in enumerate(self.plan.envs):
            with self.at(f"envs[{i}]"):
                if self.labels.index(env.label) < i:
                    raise UsageError(f"another env is called {env.label!r} too; give each its own `name`")
                self._make(env, f"envs[{i}]")
            if env.score_range and not -math.inf < env.score_range[0] < env.score_range[1] < math.inf:
                self.problems.append(f"envs[{i}].score_range: give a low and then a higher finite return")

    def entries(self, models: Models, place: str) -> Iterator[PlannedEntry]:
        before = len(self.problems)
        matches: list[Match] = []
        env_fields = patterns.fields_of(" ".join(models.envs or ()))
        with self.at(f"{place}.path"):
            if not (matches := patterns.find(patterns.portable(models.path), self.folder, env_fields)):
                raise UsageError(f"no file matches {models.path!r}; paths start at {self.folder}")
        self._check_settings(models, place)
        if len(self.problems) > before:
            return
        if matches[0].is_baseline:
            self.baselines.append((models, matches[0], place))
            return
        pairs = (self._named_envs if models.envs or self.plan.envs else self._own_envs)(
            models, matches, place
        )
        options = self.plan.options
        backends, modes = dict.fromkeys(options.backend), dict.fromkeys(options.deterministic)
        for (match, env), backend, deterministic in itertools.product(pairs, backends, modes):
            yield self._entry(models, match, env, backend, deterministic)

    def baseline_entries(self, others: list[PlannedEntry]) -> list[PlannedEntry]:
        """An entry for each baseline in each env, whatever the options. `others` are those of the models."""
        hosts = {each.env: each for each in reversed(others) if each.entry.env != _UNKNOWN}
        found = []
        for models, match, place in self.baselines:
            with self.at(f"{place}.path"):
                baseline = Baseline.named(match.name)
                if models.envs or self.plan.envs:
                    envs = [env for _, env in self._named_envs(models, [match], place)]
                else:
                    envs = [env for env in hosts if baseline.function is None or env.stated.id != DECLARED]
                    if not envs and not self.problems:
                        self.problems.append(_no_env(place, models, "a baseline declares none"))
                for env in envs:
                    planned = self._entry(structs.replace(models, normalize=None), match, env, "auto", True)
                    is_open = env.stated.id == DECLARED or is_robot(env.stated.id)
                    found.append(
                        replace(planned, baseline=baseline, host=hosts.get(env) if is_open else None)
                    )
        return found

    def tell_apart(self, entries: list[Entry]) -> None:
        """Refuse entries that no report could tell apart. A file in several methods takes their names."""
        files, places = set[object](), dict[object, str]()
        for entry in entries:
            group = entry.method, entry.env, entry.options
            if (group, entry.model) in files:
                self.problems.append(f"models: {entry.model} is listed twice; give each its own `method`")
                return
            files.add((group, entry.model))
            if (other := places.setdefault((group, entry.run, entry.step), entry.model)) != entry.model:
                self.problems.append(
                    f"models: {other} and {entry.model} are the same method, run and step; "
                    "read {run} or {step} from the path, or give each its own `method`"
                )
                return
        uses = Counter((entry.model, entry.env, entry.options) for entry in entries)
        for entry in entries:
            if uses[entry.model, entry.env, entry.options] > 1:
                entry.model = f"{entry.model} [{entry.method}]"

    def _check_settings(self, models: Models, place: str) -> None:
        with self.at(f"{place}.method"):
            patterns.check_fields(models.method or "", models.path)
        for key, path, read in (
            ("normalize", models.normalize, read_normalization),
            ("contract", models.contract, read_overrides),
        ):
            with self.at(f"{place}.{key}"):
                patterns.check_fields(patterns.portable(path or ""), models.path)
                if path and not patterns.fields_of(path):
                    read(patterns.locate(patterns.portable(path), self.folder))
        for setting in models.set:
            with self.at(f"{place}.set"):
                read_overrides(_setting(setting))
        for label in models.envs or ():
            with self.at(f"{place}.envs"):
                patterns.check_fields(label, models.path)
                if self.plan.envs and not patterns.fields_of(label) and label not in self.labels:
                    raise UsageError(f"the plan has no env {label!r}; {did_you_mean(label, self.labels)}")

    def _make_named_envs(self, models: Models, matches: list[Match], place: str) -> None:
        """Where the plan lists no envs, those that the models name are ids."""
        for template, match in itertools.product(models.envs or (), matches):
            if (label := patterns.fill(template, match.fields)) not in self.labels:
                self.labels.append(label)
                with self.at(f"{place}.envs"):
                    if label.count(":") > template.count(":"):  # a file's name must not import code
                        raise UsageError(
                            f"{match.name} names a module in {label!r}; list that under [[envs]]"
                        )
                    self._make(Env(label), f"{place}.envs")

    def _make(self, env: Env, place: str) -> None:
        if is_robot(env.id):  # its files start at the plan's folder, as the models' do
            named = [text for text in (env.id, env.kwargs.get("settings")) if isinstance(text, str)]
            mjcf, *settings = (str(patterns.locate(patterns.portable(text), self.folder)) for text in named)
            kwargs = env.kwargs | ({"settings": settings[0]} if settings else {})
            env = structs.replace(env, id=mjcf, name=env.label, kwargs=kwargs)
        self.envs[env.label], before = EnvVariants(env), len(self.problems)
        with self.at(place):
            self.envs[env.label].for_model(None)
        if len(self.problems) > before:
            self.unmade[env.label] = self.problems[-1]

    def _named_envs(
        self, models: Models, matches: list[Match], place: str
    ) -> list[tuple[Match, EnvVariants]]:
        if not self.plan.envs:
            self._make_named_envs(models, matches, place)
        pairs = [(match, label) for match in matches for label in self._envs_of(models, match)]
        if not pairs:
            self.problems.append(f"{place}: none of the files names one of the envs {', '.join(self.labels)}")
        elif left_out := len(matches) - len({match.name for match, _ in pairs}):
            warn(f"{place}: left out {left_out:,} of the files, whose `envs` are not in the plan")
        for match, label in pairs:
            # A checkpoint can bring what its env lacks: a successor to a retired id, or a simulator.
            if label in self.unmade and isinstance(self._declared(models, match), Declared):
                self.problems.remove(self.unmade.pop(label))
        return [(match, self.envs[label]) for match, label in pairs if label in self.envs]

    def _own_envs(self, models: Models, matches: list[Match], place: str) -> list[tuple[Match, EnvVariants]]:
        """Where a plan names no env, each checkpoint plays the one that it declares."""
        found = [self._declared(models, match) for match in matches]
        if None in found or not any(isinstance(each, Declared) for each in found):
            why = f"{matches[found.index(None)].name} declares none" if None in found else found[0]
            self.problems.append(_no_env(place, models, why))
            return []
        labels = [  # the entry of a broken checkpoint will say what is wrong with it
            str(Step(each.env.id, each.kwargs)) if isinstance(each, Declared) else _UNKNOWN for each in found
        ]
        envs = [self.own_envs.setdefault(label, EnvVariants(Env(DECLARED, name=label))) for label in labels]
        return list(zip(matches, envs, strict=True))

    def _declared(self, models: Models, match: Match) -> Declared | PolicyRunnerError | None:
        try:
            with diverting_warnings():  # the check will tell them
                network = read_overrides(self._contract(models, match)).network
                return declared_by(declaring(read_source(match.path, Limits.from_environment(), network)))
        except PolicyRunnerError as error:
            return error

    def _beside(self, path: str | None, match: Match) -> Path | None:
        filled = patterns.fill(patterns.portable(path or ""), match.fields)
        return patterns.locate(filled, self.folder) if path else None

    def _contract(self, models: Models, match: Match) -> list[Path | dict[str, str] | None]:
        return [self._beside(models.contract, match), *map(_setting, models.set)]

    def _envs_of(self, models: Models, match: Match) -> list[str]:
        wanted = {patterns.fill(label, match.fields) for label in models.envs or ()}
        return [label for label in dict.fromkeys(self.labels) if label in wanted or not models.envs]

    def _entry(
        self, models: Models, match: Match, env: EnvVariants, backend: str, deterministic: bool
    ) -> PlannedEntry:
        episodes = env.stated.episodes or self.plan.episodes
        unusual = [*([backend] if backend != "auto" else []), *([] if deterministic else ["stochastic"])]
        entry = Entry(
            plan=self.name,
            model=match.name,
            env=env.stated.label,
            options=", ".join(unusual),
            method=patterns.fill(models.method, match.fields) if models.method else match.family,
            run=match.fields.get("run"),
            step=int(match.fields["step"]) if "step" in match.fields else None,
            seed=self.plan.seed,
            episodes=episodes,
            rescore=episodes if self.plan.rescore is None else self.plan.rescore,
            score_range=env.stated.score_range,
        )
        options = replace(
            env.stated.options,
            backend=backend,
            normalize=self._beside(models.normalize, match),
            contract=self._contract(models, match),
            deterministic=deterministic,
        )
        return PlannedEntry(entry, env, match.path, options)


def _no_env(place: str, models: Models, why: object) -> str:
    return (
        f"{place}: {models.path!r} has no env to play ({why}); give it one, such as "
        "envs = 'CartPole-v1', or give `envs` for all models at the top of the file"
    )


def _setting(text: str) -> dict[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"{text!r} has no value; write it as KEY=VALUE, such as action.decode=clip")
    return {key.strip(): value.strip()}
