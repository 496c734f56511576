"""Inputs to verify on: made up, or what an agent feeds the model for real observations."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from policyrunner.agents.acting.arguments import numbers
from policyrunner.agents.agent import Agent, AgentState
from policyrunner.agents.decision import build_decision
from policyrunner.agents.spaces import paths
from policyrunner.envs.baselines import Baseline
from policyrunner.envs.episodes import Step
from policyrunner.envs.options import RunOptions
from policyrunner.envs.players import Spaces, agent_for
from policyrunner.envs.source import EnvSource
from policyrunner.envs.team import Team, follows_masks
from policyrunner.evaluation.running import Job
from policyrunner.evaluation.verify.judge import Judge, NoJudgeError, Row
from policyrunner.policies.analysis import Analysis, Use
from policyrunner.policies.graphs import dims, spec_of
from policyrunner.policies.graphs.builder import Builder
from policyrunner.policies.graphs.model import Model
from policyrunner.policies.policy import Policy
from policyrunner.policies.readers.baselines import RANDOM
from policyrunner.tensors import Array
from policyrunner.tensors.errors import ShapeError

Shapes = Mapping[str, tuple[int, ...]]

_LONGEST_WINDOW = 128
_STEPS_PER_EPISODE = 200


@dataclass(frozen=True)
class Moment:
    """What an agent decides from. `starts` marks the first step of an episode."""

    obs: Any
    mask: Any
    starts: bool


def from_episodes(agent: Agent, source: EnvSource, count: int, seed: int) -> list[Moment]:
    """The first steps of as many episodes as it takes, in order. In a game, those of the agent's seats."""
    steps: list[Step] = []
    player = agent if source.agent_spaces is None else _seated(agent, source.agent_spaces)
    options = RunOptions(episodes=count, seed=seed, lanes=1, max_steps=min(count, _STEPS_PER_EPISODE))
    with contextlib.closing(Job(player, source, options, [steps.append]).play(options.seeds)) as episodes:
        for _ in episodes:
            if len(steps) >= count:
                break
    steps.sort(key=lambda step: step.seed)  # a ready-made vector env plays several at once
    if not isinstance(player, Team):
        return [Moment(step.obs, step.mask, step.index == 0) for step in steps[:count]]
    by_seat: dict[tuple[int, Any], list[Moment]] = {}
    for step in steps:
        for name in (name for name in step.obs if player.agents[name] is agent):
            mask, own = cast(Any, step.mask)[name], by_seat.setdefault((step.seed, name), [])
            own.append(Moment(step.obs[name], mask if follows_masks(agent) else None, not own))
    return [moment for own in by_seat.values() for moment in own][:count]


def _seated(agent: Agent, spaces: Mapping[Any, Spaces]) -> Team:
    """It was fitted to the first agent's spaces. Those with other spaces play at random."""
    first = next(iter(spaces.values()))
    chance = Baseline.named(RANDOM)
    return Team({name: agent if own == first else agent_for(chance, own) for name, own in spaces.items()})


def replay(agent: Agent, moments: Sequence[Moment]) -> Iterator[tuple[AgentState, Any]]:
    """The agent's state ahead of each decision, and the decision."""
    for moment in moments:
        if moment.starts:
            agent.reset()
        yield agent.get_state(), agent.act(moment.obs, moment.mask)


def as_fed(
    agent: Agent, moments: Sequence[Moment], states: Sequence[AgentState], shapes: Shapes
) -> list[Row]:
    """The model's own inputs at each moment: the decision graph, cut off where the model begins."""
    policy, masked = agent.policy, moments[0].mask is not None
    decision = build_decision(policy, agent.contract, agent.normalization, deterministic=True, masked=masked)
    nodes = {node.name: node for node in decision.model.graph.all_nodes()}
    builder, cut = Builder(decision.model.ir), {}
    for value in _real_inputs(policy.one_row(shapes)):
        readers = (nodes[user.name].inputs[index] for user, index in value.uses() if user.name in nodes)
        spec = spec_of(value)
        cut[spec.name] = next(readers, None) or builder.constant(np.zeros(spec.at(1), spec.dtype))
    builder.finish({f"fed.{name}": value for name, value in cut.items()})

    binding, places = policy.compile_rows(decision.model).bind(len(moments)), paths(agent.observation_space)
    columns = {
        name: [numbers(m.obs, places[key], False) for m in moments]
        for key, name in decision.observations.items()
    }
    columns |= {
        f"state_in.{n}": [s.memory[spec.name] for s in states] for n, spec in enumerate(decision.states)
    }
    columns |= {"mask": [moment.mask for moment in moments]} if masked else {}
    for name, column in columns.items():
        target = binding.inputs[name].data
        target[...] = np.reshape(column, target.shape)
    binding.run()
    return [
        {name: binding.outputs[f"fed.{name}"].data[row, ...] for name in cut} for row in range(len(moments))
    ]


def _real_inputs(model: Model) -> list[ir.Value]:
    noise = {source.name for source in model.noise}
    return [value for value in model.graph.inputs if value.name not in noise]


def made_up(policy: Policy, judge: Judge, shapes: Shapes, count: int, seed: int) -> list[Row]:
    """Random inputs that suit their uses. Where the judge cannot take them, tamer ones are tried."""
    uses, rng = Analysis(policy.one_row(shapes)).inputs, np.random.default_rng(seed)
    for tame in (False, True):
        rows: list[Row] = [{name: _draw(use, rng, tame) for name, use in uses.items()} for _ in range(count)]
        with contextlib.suppress(NoJudgeError):
            if not any(np.isnan(x).any() for row in rows for x in judge.run(row).values()):
                break
    return rows


def _draw(use: Use, rng: np.random.Generator, tame: bool) -> Array:
    shape, dtype = use.shape, use.spec.dtype
    values: Array
    if use.choices is not None:
        values = rng.integers(0, use.choices).reshape(shape)
    elif use.allows is not None or use.keeps is not None:  # mostly allowed, mostly kept
        values = (rng.random(shape) < 0.8) == (use.keeps if use.allows is None else use.allows)
    elif use.scales_pixels or dtype == np.uint8:
        values = rng.integers(0, 256, shape)
    elif dtype.kind != "f":
        values = np.ones(shape) if tame else rng.integers(0, 2, shape)
    else:
        values = rng.uniform(0.1, 0.9, shape) if tame or use.is_convolved else rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def open_shapes(policy: Policy, judge: Judge, given: Shapes) -> Shapes:
    """A row's shapes, where the file leaves sizes open: as given, or the smallest that the judge takes."""
    with contextlib.suppress(ShapeError):
        policy.one_row(given)
        return given
    declared = {spec_of(value): dims(value) for value in policy.model.graph.inputs}
    for size in range(1, _LONGEST_WINDOW + 1):
        shapes = {spec.name: given.get(spec.name) or _filled(shape, size) for spec, shape in declared.items()}
        if max(map(math.prod, shapes.values())) > 2**22:
            break
        with contextlib.suppress(NoJudgeError):
            judge.run({spec.name: np.ones(shapes[spec.name], spec.dtype) for spec in declared})
            return shapes
    name = next(spec.name for spec, shape in declared.items() if _filled(shape, 1) != _filled(shape, 2))
    raise ShapeError(
        f"{policy.name}: input {name!r} has open sizes; give its shape for one agent with "
        f"--set inputs.{name}.shape=1,..., or give --env"
    )


def _filled(shape: Sequence[object] | None, size: int) -> tuple[int, ...]:
    if shape is None:
        return (1, size)
    return tuple(dim if isinstance(dim, int) else size if axis else 1 for axis, dim in enumerate(shape))
