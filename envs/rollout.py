"""Playing episodes, whole or step by step: one batched decision, then one step of every active lane."""

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from typing_extensions import Self

from policyrunner.agents.agent import Agent
from policyrunner.agents.contract.settings import ContractLike
from policyrunner.agents.errors import DecisionError
from policyrunner.envs.baselines.function import FunctionPlayer
from policyrunner.envs.batches import Batch, Flags, snapshot, take
from policyrunner.envs.episodes import Ending, Episode, Step, plain
from policyrunner.envs.errors import EpisodeError
from policyrunner.envs.lanes.base import LaneError, Outcome
from policyrunner.envs.options import RunOptions, Wrapper
from policyrunner.envs.outputs import Outputs, giving, has_outputs, last_outputs
from policyrunner.envs.players import Policies, may_keep_state, members_of, player_for
from policyrunner.envs.seed_check import SeedCheck
from policyrunner.envs.source import EnvLike, EnvSource
from policyrunner.envs.team import Player, Team, follows_masks
from policyrunner.envs.training import loaded, source_for
from policyrunner.envs.training.atari import NEW_LIFE
from policyrunner.tensors.errors import warn

DEFAULT_MAX_STEPS = 108_000  # half an hour of Atari, for envs that set no limit


def rollout(
    policy: Policies,
    env: EnvLike = None,
    episodes: int = 1,
    *,
    seed: int = 0,
    backend: Any = None,
    normalize: Any = None,
    contract: ContractLike = None,
    deterministic: bool | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Wrapper] | None = (),
    atari: bool = False,
    lanes: int = 1,
    max_steps: int | None = None,
    reuse_envs: bool = False,
    outputs: Outputs = False,
) -> Generator[Step, None, None]:
    """Yield every `Step` of the episodes that `evaluate` would play with the same arguments.

    >>> for step in rollout("cartpole.onnx", "CartPole-v1", episodes=3):  # doctest: +SKIP
    ...     buffer.add(step.obs, step.action, step.reward, step.next_obs, step.terminated)

    With more than one lane, or a vector env, the steps of different episodes are interleaved; `step.seed`
    tells them apart. Envs are closed when the iterator ends or is closed, unless they are the caller's.

    `outputs` names outputs of the model, such as "value", to give in `step.outputs`; True stands for all.
    """
    options = RunOptions.among(locals())
    policy = loaded(policy, options)
    source = source_for(policy, env, options)
    agent = giving(player_for(policy, source, **options.for_agent), outputs)

    def steps() -> Generator[Step, None, None]:  # apart, so that bad arguments are refused at the call
        with RolloutLoop(agent, source, options.seeds, options) as loop:
            for event in loop.run(steps=True):
                if isinstance(event, Step):
                    yield event
                    continue
                source.wrapper_check.warn(event.changes)
                if event.note:
                    warn(f"{source.name}: {event.note}")

    for note in (*source.training_notes, *source.notes):
        warn(f"{source.name}: {note}")
    source.wrapper_check.warn(source.wrapper_check.changes)
    return steps()


class RolloutLoop:
    """Plays one episode for each seed, and closes its envs on leaving a `with` block.

    Of n lanes, lane k plays episodes k, k + n and so on. Were a vacant lane given the next episode, then
    among envs that differ, as a vector env's may, those with short episodes would count for more.

    The agent's ids are the lanes. All bookkeeping is by arrays, so a step costs no Python for each lane.
    """

    def __init__(self, agent: Player, source: EnvSource, seeds: Sequence[int], options: RunOptions) -> None:
        self._agent = copy.copy(agent)  # the caller's keeps its memory and its noise
        self._has_outputs = has_outputs(self._agent)
        self._source = source
        self._schedule = seeds
        self._cap = options.max_steps or source.step_limit or DEFAULT_MAX_STEPS
        self._info_keys = options.info_keys
        source.check_seeds(seeds)
        if not options.lanes and (source.needs_one_lane or may_keep_state(agent)):
            options = dataclasses.replace(options, lanes=1)
        functions = [each for each in members_of(self._agent) if isinstance(each, FunctionPlayer)]
        self._repeat_checks = [each.watched() for each in functions if source.render_mode is None]
        self.lanes = source.open(max(len(seeds), 1), options, masked=follows_masks(agent))
        if isinstance(self._agent, Team):
            self._agent.waiting = self.lanes.waiting
        self._due = list(range(self.lanes.width))  # each lane's next episode, as a place in the schedule
        self._waiting = self._due[: len(seeds)]  # the vacant lanes that have an episode to come
        self._seeds = [0] * self.lanes.width
        self._totals = np.zeros(self.lanes.width)
        self._clipped: Any = None
        self._tick = 0  # steps of the loop; an episode's length is the ticks since it began
        self._began = np.zeros(self.lanes.width, np.int64)
        self._next_cap = self._cap  # no episode reaches its cap before this tick
        self._seed_check: SeedCheck | None = None
        self._watch = source.wrapper_check.watch()
        self._minds_lives = source.training and isinstance(agent, Agent) and agent.get_state().memory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._watch:
            self._watch.follow([])
        self.lanes.close()

    def run(self, *, steps: bool, until: float = math.inf) -> Iterator[Step | Episode]:
        """Yield each episode as it finishes, and before that, if asked, each of its steps.

        What has not finished when `time.perf_counter` reaches `until` is dropped.
        """
        try:
            while self._fill() and time.perf_counter() < until:
                obs, masks = self.lanes.observe()
                actions = self._decide(obs, masks)
                if steps:
                    seen = copy.deepcopy((obs, masks, actions))  # an env may change its action in place
                outcome = self._step(actions)
                if self._minds_lives:
                    self._forget_past_lives()
                done = self._done(outcome)
                if steps:
                    yield from self._steps(*seen, outcome, done)
                if 1 in done.tobytes():
                    yield from self._finish(outcome, done, steps=steps)
        except LaneError as error:
            raise self._error(error.lane, str(error)) from error.__cause__

    def _fill(self) -> bool:
        """Start episodes where lanes are vacant; returns whether any is in play."""
        if self._waiting and (ready := self.lanes.ready(self._waiting)):
            self._waiting = sorted({*self._waiting} - {*ready})
            self._start(sorted(ready))
        return len(self.lanes.active) > 0

    def _start(self, vacant: list[int]) -> None:
        for lane in vacant:
            self._seeds[lane] = int(self._schedule[self._due[lane]])
            self._due[lane] += self.lanes.width
        seeds = [self._seeds[lane] for lane in vacant]
        self._totals[vacant] = 0.0
        self._began[vacant] = self._tick
        if self._clipped is not None:
            self._clipped[vacant] = 0
        with self._seed_check.resetting() if self._seed_check else contextlib.nullcontext():
            self.lanes.start(vacant, seeds)
        if self._watch:
            self._watch.follow(self.lanes.envs())
        self._agent.reset(vacant, seeds)
        if not self._tick and self.lanes.check_seeds and self._source.render_mode is None:
            self._seed_check = SeedCheck(self.lanes, vacant[0], seeds[0], to_the_end=self._source.owned)

    def _decide(self, obs: Batch, masks: Flags | None) -> Batch:
        lanes = self.lanes
        try:
            ids = None if len(lanes.active) == lanes.width else lanes.active.tolist()
            actions = self._agent.act_batch(obs, ids, masks)
        except DecisionError as error:
            at_fault = [lane for lane in lanes.active.tolist() if lane in error.ids]
            raise self._error(min(at_fault, key=self._seeds.__getitem__), error.cause) from error
        if (clipped := self._agent.clipped) is not None:
            if self._clipped is None:
                self._clipped = np.zeros((lanes.width, *clipped.shape[1:]), np.int64)
            self._clipped[lanes.rows] += clipped
        return actions

    def _step(self, actions: Batch) -> Outcome:
        lanes, seed_check = self.lanes, self._seed_check
        if seed_check and seed_check.watching:
            row = int(np.searchsorted(lanes.active, seed_check.lane))
            action = snapshot(actions, [row])
            rewards, terminated, truncated = outcome = lanes.step(actions)
            seed_check.watch(action, rewards[row], terminated[row] or truncated[row])
        else:
            outcome = lanes.step(actions)
        if (row := np.isfinite(outcome.rewards).tobytes().find(0)) >= 0:  # far quicker than `all`
            raise LaneError(lanes.active[row], f"the reward is {outcome.rewards[row]}; correct the env")
        self._totals[lanes.rows] += outcome.rewards
        self._tick += 1
        return outcome

    def _forget_past_lives(self) -> None:
        """Clear a recurrent policy's memory wherever its training began an episode. Its noise runs on."""
        agent = cast(Agent, self._agent)
        for lane in self.lanes.active.tolist():
            if self.lanes.info(lane).get(NEW_LIFE):
                noise = agent.get_state(lane).noise
                agent.reset([lane])
                agent.set_state(lane, dataclasses.replace(agent.get_state(lane), noise=noise))

    def _done(self, outcome: Outcome) -> Flags:
        done = outcome.terminated | outcome.truncated
        if self._tick >= self._next_cap:
            began = self._began[self.lanes.rows]
            done |= self._tick - began >= self._cap
            self._next_cap = int(began[~done].min(initial=self._tick)) + self._cap
        return done

    def _steps(
        self, obs: Batch, masks: Flags | None, actions: Batch, outcome: Outcome, done: Flags
    ) -> Iterator[Step]:
        outputs = last_outputs(self._agent, len(done)) if self._has_outputs else None
        for row, lane in enumerate(self.lanes.active.tolist()):
            terminated = bool(outcome.terminated[row])
            yield Step(
                seed=self._seeds[lane],
                index=self._tick - int(self._began[lane]) - 1,
                obs=take(obs, row),
                mask=None if masks is None else masks[row],
                action=take(actions, row),
                reward=float(outcome.rewards[row]),
                next_obs=self.lanes.last_obs(lane),
                terminated=terminated,
                truncated=bool(outcome.truncated[row] or (done[row] and not terminated)),
                info=_kept(self.lanes.info(lane)),
                outputs=outputs[row] if outputs else {},
            )

    def _finish(self, outcome: Outcome, done: Flags, *, steps: bool) -> list[Episode]:
        over = self.lanes.active[done].tolist()
        endings: list[Ending] = [
            "terminated" if terminated else "truncated" if truncated else "capped"
            for terminated, truncated in zip(outcome.terminated[done], outcome.truncated[done], strict=True)
        ]
        episodes = list(map(self._episode, over, endings))
        self.lanes.stop(over)
        if self._watch:  # it lets go of closed envs, whose emulators the next ones can then have
            self._watch.follow(self.lanes.envs())
        self._waiting += [lane for lane in over if self._due[lane] < len(self._schedule)]
        if seed_check := self._seed_check:
            seed_check.watching &= seed_check.lane not in over
        if not self._waiting and not len(self.lanes.active):
            episodes[-1] = dataclasses.replace(episodes[-1], note=self._verdict(alone=not steps))
        return episodes

    def _verdict(self, *, alone: bool) -> str | None:
        """Why the episodes may not repeat. A function is asked first, or the env would get its blame."""
        note = next(filter(None, (check.verdict() for check in self._repeat_checks)), None)
        if note is None and self._seed_check:
            note = self._seed_check.verdict(alone=alone)
            self.lanes.stop(self.lanes.active.tolist())
        return note

    def _episode(self, lane: int, ending: Ending) -> Episode:
        if not math.isfinite(self._totals[lane]):
            raise LaneError(lane, f"the rewards add up to {self._totals[lane]}; correct the env")
        info = self.lanes.info(lane)
        return Episode(
            seed=self._seeds[lane],
            total_reward=float(self._totals[lane]),
            length=self._tick - int(self._began[lane]),
            ending=ending,
            success=_flag(info.get("is_success", info.get("success"))),
            info={key: plain(info[key]) for key in self._info_keys if key in info},
            clipped=None if self._clipped is None else tuple(self._clipped[lane].ravel().tolist()),
            agent_returns=self.lanes.agent_returns(lane),
            changes=self._watch.changes() if self._watch else (),
        )

    def _error(self, lane: int, cause: str) -> EpisodeError:
        return EpisodeError(self._source.name, self._seeds[lane], self._tick - int(self._began[lane]), cause)


def _flag(value: Any) -> bool | None:
    """One number as yes or no. Anything else, such as a dict of goals or NaN, says neither."""
    try:
        number = float(np.asarray(value).item())
    except (TypeError, ValueError):
        return None
    return None if math.isnan(number) else bool(number)


def _kept(value: Any) -> Any:
    """A copy of an info's dicts and arrays. Other objects, which may be whole simulators, are shared."""
    if isinstance(value, dict):
        return {key: _kept(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray | list) else value
