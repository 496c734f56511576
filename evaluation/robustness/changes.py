"""The changes that a test of robustness makes, each as a job."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from typing_extensions import Self

from policyrunner.agents.agent import Agent
from policyrunner.agents.spaces import brief, has_bounds, mask_size, paths
from policyrunner.envs.episodes import plain
from policyrunner.envs.errors import check_count
from policyrunner.envs.options import RunOptions
from policyrunner.envs.source import EnvLike, EnvSource
from policyrunner.envs.team import Player, Team
from policyrunner.envs.training import sources_for
from policyrunner.envs.wrappers import ActionNoise, HeldFeature, ObservationDelay, ObservationNoise
from policyrunner.envs.wrappers.perturbations import boxes_of, check_level, half_range
from policyrunner.envs.wrappers.single_agent import one_agent_remedy
from policyrunner.evaluation.moments import Moments
from policyrunner.evaluation.running import Job
from policyrunner.evaluation.studies.roles import Perturbed
from policyrunner.tensors.errors import PolicyRunnerError, UsageError, did_you_mean, diverting_warnings

USUAL_NOISE = (0, 0.05, 0.1, 0.2, 0.5)
USUAL_DELAYS = (0, 1, 2, 4)
_MOST_HELD = 32  # features, beyond which they are not all tried unasked
_MEASURED_SEEDS = range(10)  # whatever is played, so that an episode is the same alone as among others
_MOST_SPELT = 1000  # numbers of an array that a result's provenance gives in full


class _Feature(NamedTuple):
    key: str
    place: int | None = None  # in the flattened Box; None for all of it

    @property
    def name(self) -> int | str:
        if self.place is None:
            return self.key or "all"
        return f"{self.key}[{self.place}]" if self.key else self.place


@dataclass(frozen=True)
class Changes:
    """The levels that were asked for. Where none were, they are the usual ones, as far as an env allows."""

    noise: Sequence[float]
    action_noise: Sequence[float]
    delay: Sequence[int]
    arguments: Sequence[tuple[str, Any]]
    hold: bool | Sequence[int | str]
    are_usual: bool = False

    @classmethod
    def checked(cls, noise: Any, action_noise: Any, delay: Any, vary: Any, hold: Any) -> Self:
        """From the arguments of `robustness`."""
        if all(each is None for each in (noise, action_noise, delay, vary, hold)):
            return cls(USUAL_NOISE, USUAL_NOISE, USUAL_DELAYS, (), True, are_usual=True)
        if vary is not None and not (isinstance(vary, Mapping) and all(map(_is_name, vary))):
            raise UsageError(f"vary is {vary!r}; expected values by argument, such as {{'g': [8, 10, 12]}}")
        arguments = [(name, value) for name, values in (vary or {}).items() for value in _levels(values)]
        noise, action_noise, delay = map(_levels, (noise, action_noise, delay))
        for name, levels in (("noise", noise), ("action_noise", action_noise)):
            for level in levels:
                check_level(f"a level of {name}", level)
        for steps in delay:
            check_count("a delay", steps, least=0)
        hold = hold if isinstance(hold, bool) else _levels(hold)
        if not (noise or action_noise or delay or arguments or hold):
            raise UsageError("there is nothing to change; give some levels, or no option for the usual ones")
        return cls(noise, action_noise, delay, arguments, hold)

    def perturbed(self, job: Job) -> Iterator[tuple[Perturbed, Job]]:
        """The job inside each wrapper. At level 0 it is the job itself, whose episodes are played once."""
        if not (self.noise or self.action_noise or self.delay or self.hold):
            return
        source, mask_key = job.source, _mask_key(job.agent)
        boxes = boxes_of(source.observation_space, mask_key)
        self._check_fit(source, boxes)
        masked = {"mask_key": mask_key} if mask_key else {}
        features, play = self._features(boxes), _OrdinaryPlay(job, boxes)

        def inside(kind: Callable[..., Any], **arguments: Any) -> Job:
            return replace(job, source=source.inside(functools.partial(kind, **arguments)))

        for level in self.noise if boxes else ():
            shaken = inside(ObservationNoise, level=level, spread=play.spreads()) if level else job
            yield Perturbed("noise", level), shaken
        for level in self.action_noise:
            shaky = inside(ActionNoise, level=level, spread=play.action_spreads(), **masked) if level else job
            yield Perturbed("action_noise", level), shaky
        for steps in self.delay:
            late = inside(ObservationDelay, steps=steps, **masked) if steps else job
            yield Perturbed("delay", steps), late
        for feature in features:
            held = inside(HeldFeature, value=play.mean(feature), index=feature.place, key=feature.key)
            yield Perturbed("hold", feature.name), held

    def _check_fit(self, source: EnvSource, boxes: Mapping[str, Box]) -> None:
        needs = f"{source.name}: noise, delays and held features need a plain gymnasium env"
        if source.agent_spaces:
            raise UsageError(f"{needs}, and this is a game; use only vary, or {one_agent_remedy(source)}")
        if not source.is_single:
            raise UsageError(f"{needs}, and this is a vector or a pool; give its id, or use only vary")
        if (self.noise or self.hold) and not (boxes or self.are_usual):
            raise UsageError(
                f"{source.name}: noise and held features need a Box in the observation, which is "
                f"{brief(source.observation_space)}; use action noise or a delay"
            )
        for level in self.action_noise if mask_size(source.action_space) else ():
            check_level("a level of action_noise", level, most=1)

    def _features(self, boxes: Mapping[str, Box]) -> list[_Feature]:
        whole = [_Feature(key) for key in boxes]
        single = [  # an image is held whole or not at all
            _Feature(key, place)
            for key, box in boxes.items()
            if len(box.shape) < 3
            for place in range(math.prod(box.shape))
        ]
        if self.hold is True:
            images = [feature for feature in whole if len(boxes[feature.key].shape) >= 3]
            found = whole if len(single) > _MOST_HELD and len(whole) > 1 else single + images
            return [] if self.are_usual and not 1 < len(found) <= _MOST_HELD else found
        by_name = {str(feature.name): feature for feature in (*whole, *single)}
        for name in (names := list(dict.fromkeys(map(str, self.hold or ())))):
            if name not in by_name:
                raise UsageError(
                    f"hold: the observation has no feature {name!r}; {did_you_mean(name, by_name)}"
                )
        return [by_name[name] for name in names]


def varied_jobs(
    read: Sequence[tuple[Any, RunOptions]], env: EnvLike, options: RunOptions, name: str, value: Any
) -> list[tuple[Perturbed, Job]]:
    """Each policy's job with one argument of the env changed, just as `evaluate` would make it."""
    role, kwargs = Perturbed(name, plain(value), is_argument=True), {**options.env_kwargs, name: value}
    try:
        with diverting_warnings():  # the unchanged jobs have told them
            sources = sources_for([policy for policy, _ in read], env, replace(options, env_kwargs=kwargs))
            return [
                (role, Job.build(policy, source, replace(own, env_kwargs=kwargs)))
                for (policy, own), source in zip(read, sources, strict=True)
            ]
    except PolicyRunnerError as error:
        raise UsageError(f"vary {name}={value!r}: {error}") from error


class _OrdinaryPlay:
    """What a policy sees and does in a few episodes, which are played when that is first asked."""

    def __init__(self, job: Job, observed: Iterable[str]) -> None:
        self._job, seen, done = job, job.source.observation_space, job.source.action_space
        self._observations = {key: Moments(paths(seen)[key], "obs") for key in observed}
        self._actions = {key: Moments(paths(done)[key], "action") for key in boxes_of(done)}
        self._is_played = False

    def spreads(self) -> Any:
        self._play()
        return _spelt({key: each.deviation for key, each in self._observations.items()})

    def action_spreads(self) -> Any:
        """Half the range of each Box. One that has none gets its own deviation."""
        boxes = boxes_of(self._job.source.action_space)
        halves = {key: half_range(box) for key, box in boxes.items() if has_bounds(box)}
        if len(halves) == len(boxes):
            return None
        self._play()
        return _spelt({key: each.deviation for key, each in self._actions.items()} | halves)

    def mean(self, feature: _Feature) -> Any:
        self._play()
        mean = np.asarray(self._observations[feature.key].mean)
        return _spelt({"": mean if feature.place is None else mean.flat[feature.place]})

    def _play(self) -> None:
        if not self._is_played:
            job, observers = self._job, [*self._observations.values(), *self._actions.values()]
            # In one lane the steps come in one order, and so the sums have the same bits for any options.
            alone = replace(job, observers=observers, options=replace(job.options, lanes=1))
            list(alone.play(_MEASURED_SEEDS))
            self._is_played = True


def _mask_key(player: Player) -> str | None:
    """The entry of the observation that a player takes for its action mask."""
    if isinstance(player, Team):
        return None
    return player.contract.mask.key if isinstance(player, Agent) else player.mask_key


def _spelt(by_key: Mapping[str, Any]) -> Any:
    """Arrays as the literals that `--wrapper` takes, so that a provenance says how to play again."""
    spelt = {key: array.tolist() if array.size <= _MOST_SPELT else array for key, array in by_key.items()}
    return spelt.get("", spelt)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(name)


def _levels(given: Any) -> list[Any]:
    """One value stands for a list of it. A level that recurs is tried once."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    levels = [] if given is None else list(given) if is_many else [given]
    levels = [level.item() if isinstance(level, np.generic) else level for level in levels]
    return list({repr(plain(level)): level for level in levels}.values())
