"""The text of a policy's C file: its steps, its checks, its public functions and its self-test."""

from collections.abc import Sequence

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
from policyrunner.policies.compiler.render.c_program import ProgramText, prelude
from policyrunner.policies.compiler.schedule import reachable
from policyrunner.tensors import Array, TensorSpec

MOST_ON_THE_STACK = 16_384  # bytes of room to work in; more goes into the state

_STATUSES = {"observation": "BAD_OBSERVATION", "mask": "EMPTY_MASK", "output": "BAD_OUTPUT"}

_ALL = """\
static int {p}_all(const uint8_t *flags, int count)
{{
    uint8_t all = 1;
    for (int i = 0; i < count; i++) all &= flags[i];
    return all;
}}

"""


class SourceWriter:
    """Outputs go to the structure `work`, and on to the action and the state once they are checked."""

    def __init__(self, interface: Interface, decision: Decision, program: RowProgram) -> None:
        self.interface, self.decision, self.inputs = interface, decision, program.inputs
        self.p, self.P = interface.prefix, interface.prefix.upper()
        given = dict(zip((spec.name for spec in program.outputs), program.results, strict=True))
        outputs = [member._replace(name=f"action_{member.name}", remark="") for member in interface.action]
        outputs += [
            member._replace(name=f"next_{member.name}", tensor=f"state_out.{n}", remark="")
            for n, member in enumerate(interface.memory)
        ]
        if decision.watches:
            outputs.append(
                Member("flags", given["status"].dtype, given["status"].size, "status", "1 while all is well")
            )
        self.results = {member.name: given[member.tensor] for member in outputs}
        # An argmax hides wrong last bits, so the self-test also looks at the action's last layer.
        ahead = reachable([given[name].operation for name in decision.actions.values()])
        if layers := [layer for layer in ahead if isinstance(layer, Dense)]:
            last = max(layers, key=lambda layer: layer.created)
            self.results["scores"] = RowTensor(last, (last.size,))
            outputs.append(
                Member("scores", last.dtype, last.size, remark="of the last layer, for the self-test")
            )
        self.outputs = outputs
        homes = {member.tensor: f"obs->{member.name}" for member in interface.obs}
        homes |= {member.tensor: f"state->{member.name}" for member in interface.memory}
        arrays = [
            *program.inputs,
            *(TensorSpec(member.name, member.dtype, (member.size,)) for member in outputs),
        ]
        places = [
            *(homes[spec.name] for spec in program.inputs),
            *(f"work->{member.name}" for member in outputs),
        ]
        plan = write_plan(arrays, list(self.results.values()), PLAIN)
        self.text, self.looks_up = ProgramText(plan, self.p, places), bool(plan.complaints)
        rooms = [Member(name, room.dtype, room.size) for name, room in self.text.temporaries.items()]
        self.work = [*rooms, *outputs, *[Member("fault", INT64, 1)] * self.looks_up]
        self.works_in_state = size_in_bytes(self.work) > MOST_ON_THE_STACK

    def evaluate(self, feeds: dict[str, Array]) -> dict[str, Array]:
        """What the C code will give for one agent, by the names of the graph's outputs."""
        arrays = reference.evaluate(list(self.results.values()), [feeds[spec.name] for spec in self.inputs])
        return {member.tensor: array for member, array in zip(self.outputs, arrays, strict=True)}

    def source(self, header: str, decisions: Sequence[dict[str, Array]]) -> str:
        p, text = self.p, self.text
        parts = [
            *([] if self.works_in_state else [structure(f"{p}_work", self.work)]),
            *text.functions,
            self._decide(),
            self._public(),
            self._self_test(decisions),
        ]
        code = "\n\n".join(parts)
        top = f'/* {MARK}. Do not edit; see {comment(header)}. */\n#include "{header}"\n'
        return "\n".join([top, prelude(p, code), "\n\n".join(text.constants), "", code, ""])

    def _decide(self) -> str:
        p, P, interface = self.p, self.P, self.interface
        checks = [
            f"/* {comment(watch.cause)} */\n    if (!{p}_all(work->flags + {watch.columns.start}, "
            f"{watch.columns.stop - watch.columns.start})) return {P}_{_STATUSES[watch.subject]};"
            for watch in self.decision.watches
            if watch.fatal
        ]
        lines = [
            *(
                f"(void){name};"
                for name in ("state", "obs")
                if not any(f"{name}->" in call for call in self.text.calls)
            ),
            *["work->fault[0] = 0;"] * self.looks_up,
            *self.text.calls,
            *checks,
            *[f"if (work->fault[0]) return {P}_BAD_INDEX;"] * self.looks_up,
            *(
                f"memcpy(action->{m.name}, work->action_{m.name}, sizeof action->{m.name});"
                for m in interface.action
            ),
            *(
                f"memcpy(state->{m.name}, work->next_{m.name}, sizeof state->{m.name});"
                for m in interface.memory
            ),
            f"return {P}_OK;",
        ]
        parameters = f"(\n    {p}_state *state, const {p}_obs *obs, {p}_action *action, {p}_work *work)"
        body = "".join(f"    {line}\n" for line in lines)
        return f"""{_ALL.format(p=p) * bool(checks)}{P}_STEP int {p}_steps{parameters}
{{
{body}}}

#ifdef {P}_ASKS_CPU
__attribute__((target("avx2,fma"))) static int {p}_steps_with_fma{parameters}
{{
    return {p}_steps(state, obs, action, work);
}}
#endif

static int {p}_decide{parameters}
{{
#ifdef {P}_ASKS_CPU
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return {p}_steps_with_fma(state, obs, action, work);
#endif
    return {p}_steps(state, obs, action, work);
}}"""

    @property
    def _room(self) -> str:
        """Declares `work`."""
        p = self.p
        return f"{p}_work *work = &state->work;" if self.works_in_state else f"{p}_work work[1];"

    def _public(self) -> str:
        p = self.p
        clear = [f"    memset(state->{m.name}, 0, sizeof state->{m.name});" for m in self.interface.memory]
        clearing = "\n".join(clear or ["    (void)state;"])
        return f"""void {p}_reset({p}_state *state)
{{
{clearing}
}}

int {p}_act({p}_state *state, const {p}_obs *obs, {p}_action *action)
{{
    {self._room}
    return {p}_decide(state, obs, action, work);
}}"""

    def _self_test(self, decisions: Sequence[dict[str, Array]]) -> str:
        p, count = self.p, len(decisions)

        def listed(name: str, kind: str, rows: Sequence[str], inner: str = "") -> str:
            body = "".join(f"    {row},\n" for row in rows)
            return f"static const {kind} {p}_recorded_{name}[{count}]{inner} = {{\n{body}}};\n"

        def observed(tensors: dict[str, Array]) -> str:
            arrays = (tensors.get(m.tensor, np.zeros(1, m.dtype)) for m in self.interface.obs)
            return f"{{{', '.join(initializer(array, '    ') for array in arrays)}}}"

        compared = [member for member in self.outputs if member.tensor != "status"]
        tables = [listed("obs", f"{p}_obs", [observed(tensors) for tensors in decisions])]
        tables += [
            listed(
                m.name,
                type_name(m.dtype),
                [initializer(given[m.tensor], "    ") for given in decisions],
                f"[{m.size}]",
            )
            for m in compared
        ]
        checks = "".join(
            f"        if (memcmp(work->{m.name}, {p}_recorded_{m.name}[n], sizeof work->{m.name}))\n"
            "            return n + 1;\n"
            for m in compared
        )
        return f"""#ifdef {self.P}_SELF_TEST
{"".join(tables)}
int {p}_self_test({p}_state *state)
{{
    {self._room}
    {p}_action action;
    {p}_reset(state);
    for (int n = 0; n < {count}; n++) {{
        if ({p}_decide(state, &{p}_recorded_obs[n], &action, work) != {self.P}_OK) return n + 1;
{checks}    }}
    return 0;
}}
#endif"""
