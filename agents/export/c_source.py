"""The text of a policy's C file: its steps, its checks, its public functions and its self-test."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from string import Template

import numpy as np

from policyrunner.agents.decision import Decision
from policyrunner.agents.export.c_interface import (
    MARK,
    Interface,
    Member,
    comment,
    size_in_bytes,
    structure,
)
from policyrunner.policies.backends.native.rows import RowProgram
from policyrunner.policies.compiler import reference
from policyrunner.policies.compiler.codegen.memory import PLAIN
from policyrunner.policies.compiler.codegen.plan import write_plan
from policyrunner.policies.compiler.instructions import INT64
from policyrunner.policies.compiler.operations import Dense, RowTensor
from policyrunner.policies.compiler.render.c import initializer, type_name
from policyrunner.policies.compiler.render.c_prelude import prelude
from policyrunner.policies.compiler.render.c_program import ProgramText
from policyrunner.policies.compiler.schedule import reachable
from policyrunner.tensors import Array, TensorSpec

MOST_ON_THE_STACK = 16_384  # bytes of room to work in; more goes into the state

_STATUSES = {"observation": "BAD_OBSERVATION", "mask": "EMPTY_MASK", "output": "BAD_OUTPUT"}

_ALL = """\
static int ${p}_all(const uint8_t *flags, int count)
{
    uint8_t all = 1;
    for (int i = 0; i < count; i++) all &= flags[i];
    return all;
}"""

_ENTRIES = """\
/* One decision. The action and the memory are written only once every check has passed. */
${P}_STEP int ${p}_steps(
    ${p}_state *state, const ${p}_obs *obs, ${p}_action *action, ${p}_work *work)
{
$steps
    return ${P}_OK;
}

#ifdef ${P}_ASKS_CPU
__attribute__((target("avx2,fma"))) static int ${p}_steps_with_fma(
    ${p}_state *state, const ${p}_obs *obs, ${p}_action *action, ${p}_work *work)
{
    return ${p}_steps(state, obs, action, work);
}
#endif

static int ${p}_decide(
    ${p}_state *state, const ${p}_obs *obs, ${p}_action *action, ${p}_work *work)
{
#ifdef ${P}_ASKS_CPU
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return ${p}_steps_with_fma(state, obs, action, work);
#endif
    return ${p}_steps(state, obs, action, work);
}

void ${p}_reset(${p}_state *state)
{
$forgetting
}

int ${p}_act(${p}_state *state, const ${p}_obs *obs, ${p}_action *action)
{
    $work
    return ${p}_decide(state, obs, action, work);
}

#ifdef ${P}_SELF_TEST
$recordings

int ${p}_self_test(${p}_state *state)
{
    $work
    ${p}_action action;
    ${p}_reset(state);
    for (int n = 0; n < $count; n++) {
        if (${p}_decide(state, &${p}_recorded_obs[n], &action, work) != ${P}_OK) return n + 1;
$comparisons
    }
    return 0;
}
#endif"""


def _indented(lines: Iterable[str], depth: int = 1) -> str:
    return "\n".join("    " * depth + line for line in lines)


def _results(interface: Interface, decision: Decision, program: RowProgram) -> dict[Member, RowTensor]:
    """What a decision computes, each under the member of `work` that receives it."""
    given = dict(zip((spec.name for spec in program.outputs), program.results, strict=True))
    members = [member._replace(name=f"action_{member.name}", remark="") for member in interface.action]
    members += [
        member._replace(name=f"next_{member.name}", tensor=f"state_out.{n}", remark="")
        for n, member in enumerate(interface.memory)
    ]
    if decision.watches:
        flags = given["status"]
        members.append(Member("flags", flags.dtype, flags.size, "status", "1 while all is well"))
    results = {member: given[member.tensor] for member in members}
    # An argmax hides wrong last bits, so the self-test also looks at the action's last layer.
    ahead = reachable([given[name].operation for name in decision.actions.values()])
    if layers := [layer for layer in ahead if isinstance(layer, Dense)]:
        last = max(layers, key=lambda layer: layer.created)
        scores = Member("scores", last.dtype, last.size, remark="of the last layer, for the self-test")
        results[scores] = RowTensor(last, (last.size,))
    return results


class SourceWriter:
    """The steps compute into the structure `work`, and results go on from there once they are checked."""

    def __init__(self, interface: Interface, decision: Decision, program: RowProgram) -> None:
        self._interface, self._watches, self._inputs = interface, decision.watches, program.inputs
        self._prefix = interface.prefix
        self.results = _results(interface, decision, program)
        outputs = [TensorSpec(member.name, member.dtype, (member.size,)) for member in self.results]
        plan = write_plan([*program.inputs, *outputs], list(self.results.values()), PLAIN)
        homes = {member.tensor: f"obs->{member.name}" for member in interface.obs}
        homes |= {member.tensor: f"state->{member.name}" for member in interface.memory}
        places = [homes[spec.name] for spec in program.inputs] + [f"work->{spec.name}" for spec in outputs]
        self.text = ProgramText(plan, self._prefix, places)
        self._looks_up = bool(plan.complaints)
        self.work = [Member(name, room.dtype, room.size) for name, room in self.text.temporaries.items()]
        self.work += self.results
        if self._looks_up:
            self.work.append(Member("fault", INT64, 1, remark="not 0 after an index outside its table"))
        self.works_in_state = size_in_bytes(self.work) > MOST_ON_THE_STACK

    def evaluate(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """What the C code will give for one agent, by the names of the graph's outputs."""
        arrays = reference.evaluate(list(self.results.values()), [feeds[spec.name] for spec in self._inputs])
        return {member.tensor: array for member, array in zip(self.results, arrays, strict=True)}

    def source(self, header: str, decisions: Sequence[Mapping[str, Array]]) -> str:
        """The whole file. Its self-test replays the decisions, which are one episode's tensors by name."""
        p = self._prefix
        forgetting = [f"memset(state->{m.name}, 0, sizeof state->{m.name});" for m in self._interface.memory]
        compared = self._compared(decisions)
        entries = Template(_ENTRIES).substitute(
            p=p,
            P=p.upper(),
            steps=_indented(self._steps()),
            forgetting=_indented(forgetting or ["(void)state;"]),
            work=f"{p}_work *work = &state->work;" if self.works_in_state else f"{p}_work work[1];",
            count=len(decisions),
            recordings="\n".join(self._recordings(decisions, compared)),
            comparisons=_indented(self._comparisons(compared), 2),
        )
        parts = [] if self.works_in_state else [structure(f"{p}_work", self.work)]
        parts += self.text.functions
        if any(watch.fatal for watch in self._watches):
            parts.append(Template(_ALL).substitute(p=p))
        code = "\n\n".join([*parts, entries])
        top = f'/* {MARK}. Do not edit; see {comment(header)}. */\n#include "{header}"\n'
        return "\n".join([top, prelude(p, code), "\n\n".join(self.text.constants), "", code, ""])

    def _steps(self) -> Iterator[str]:
        """Compute, check, and hand over."""
        p, P = self._prefix, self._prefix.upper()
        for name in ("state", "obs"):
            if not any(f"{name}->" in call for call in self.text.calls):
                yield f"(void){name};"
        if self._looks_up:
            yield "work->fault[0] = 0;"
        yield from self.text.calls
        for watch in self._watches:
            if watch.fatal:
                start, stop, status = watch.columns.start, watch.columns.stop, _STATUSES[watch.subject]
                yield f"/* {comment(watch.cause)} */"
                yield f"if (!{p}_all(work->flags + {start}, {stop - start})) return {P}_{status};"
        if self._looks_up:
            yield f"if (work->fault[0]) return {P}_BAD_INDEX;"
        for name in (member.name for member in self._interface.action):
            yield f"memcpy(action->{name}, work->action_{name}, sizeof action->{name});"
        for name in (member.name for member in self._interface.memory):
            yield f"memcpy(state->{name}, work->next_{name}, sizeof state->{name});"

    def _compared(self, decisions: Sequence[Mapping[str, Array]]) -> list[Member]:
        """The results that the self-test looks at. Not one that holds NaN, whose bits differ among CPUs."""
        return [
            member
            for member in self.results
            if member.tensor != "status"
            and not any(np.isnan(tensors[member.tensor]).any() for tensors in decisions)
        ]

    def _recordings(self, decisions: Sequence[Mapping[str, Array]], compared: list[Member]) -> Iterator[str]:
        """A table of the observations, and one for each result, with a row for each decision."""
        p, count = self._prefix, len(decisions)

        def table(declaration: str, rows: Iterable[str]) -> str:
            return f"static const {declaration} = {{\n{_indented(f'{row},' for row in rows)}\n}};"

        def observation(tensors: Mapping[str, Array]) -> str:
            arrays = (tensors.get(m.tensor, np.zeros(1, m.dtype)) for m in self._interface.obs)
            return f"{{{', '.join(initializer(array, '    ') for array in arrays)}}}"

        yield table(f"{p}_obs {p}_recorded_obs[{count}]", map(observation, decisions))
        for member in compared:
            declaration = f"{type_name(member.dtype)} {p}_recorded_{member.name}[{count}][{member.size}]"
            yield table(declaration, (initializer(tensors[member.tensor], "    ") for tensors in decisions))

    def _comparisons(self, compared: list[Member]) -> Iterator[str]:
        for name in (member.name for member in compared):
            yield f"if (memcmp(work->{name}, {self._prefix}_recorded_{name}[n], sizeof work->{name}))"
            yield "    return n + 1;"
