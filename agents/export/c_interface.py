"""What a program sees of a policy in C: the names, the structures and the header that documents them."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np

from policyrunner.agents.acting.config import AgentConfig
from policyrunner.agents.decision import Decision
from policyrunner.agents.export.servos import SENSORS, TARGETS, c_declarations
from policyrunner.agents.robots.description import Servos, servos_of
from policyrunner.agents.spaces import Space, brief, leaf_name, leaves, size_of, space_to_text
from policyrunner.policies.compiler.instructions import DType
from policyrunner.policies.compiler.render.c import type_name
from policyrunner.tensors import TensorSpec
from policyrunner.tensors.errors import UsageError

MARK = "Written by policyrunner"  # in the first line, which tells our files from a user's own

_INCLUDED = ("features", "float", "math", "stddef", "stdint", "string")  # ours must not hide these headers

# The lower-case words that C, C++ or their usual headers have taken.
_RESERVED = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype
    default delete do double dynamic_cast else enum errno explicit export extern false far float for friend
    goto i386 if imaginary inline int interface linux long math_errhandling mutable namespace near new
    noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
    restrict return short signed sizeof small static static_assert static_cast stderr stdin stdout struct
    switch template this thread_local throw true try typedef typeid typename typeof union unix unsigned using
    virtual void volatile while xor xor_eq""".split()  # noqa: SIM905

_HEADER = Template("""\
/* $file - $mark. Do not edit; pack the policy again.
 *
$about
 *
 *     static ${p}_state state;      // one for each agent
 *     ${p}_obs obs;                 // fill it in before each decision
 *     ${p}_action action;
 *     ${p}_reset(&state);           // when an episode starts
 *     if (${p}_act(&state, &obs, &action) != ${P}_OK) { ... }
 *
 * The actions are, bit for bit, those of policyrunner's `native` backend. That holds at any level of
 * optimisation, in the default floating-point mode: rounding to nearest, with subnormal numbers kept.
 * The code is C99 and C++. It allocates nothing and changes nothing but its arguments, so agents with
 * states of their own may run on separate threads. Link it with -lm.
 *
 * -D${P}_SELF_TEST  adds ${p}_self_test, which proves a port on its own hardware.
 * -D${P}_UNFUSED    gives up the last bit for speed, where there is no instruction for a fused
 *     multiply-add: in WebAssembly, or on a Cortex-M0 or M3. The self-test then fails, as a rule.
 */
#ifndef ${P}_H_INCLUDED
#define ${P}_H_INCLUDED

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

${robot}/* Raw, as the env gives it. Arrays of several axes are flat, and the last axis runs fastest. */
$obs

/* Final, as the env takes it. */
$action

$state

/* What ${p}_act returns. After any but the first, the action and the agent's memory are as they were. */
enum {
    ${P}_OK = 0,
    ${P}_BAD_OBSERVATION = 1, /* it holds NaN or infinity, or a choice outside its space */
    ${P}_EMPTY_MASK = 2,      /* the mask allows no action, or no choice in one branch */
    ${P}_BAD_OUTPUT = 3,      /* the network gives NaN, or what is no action */
    ${P}_BAD_INDEX = 4        /* the network looks something up outside its table */
};

/* Start an episode: forget all memory and history. Call it before the first decision too. */
void ${p}_reset(${p}_state *state);

/* Decide once. */
int ${p}_act(${p}_state *state, const ${p}_obs *obs, ${p}_action *action);

/* Only with -D${P}_SELF_TEST. Replay recorded decisions, and return 0 if every bit is right, or else the
 * number of the first that differs. Reset the state afterwards. */
int ${p}_self_test(${p}_state *state);

#ifdef __cplusplus
}
#endif

#endif
""")


class Member(NamedTuple):
    """An array in one of the structures."""

    name: str
    dtype: DType
    size: int
    tensor: str = ""  # of the decision graph
    remark: str = ""


def comment(text: str) -> str:
    """Any text as plain words on one line, which cannot end a comment, open one or spell a trigraph."""
    printable = "".join(c if " " <= c <= "~" and c != "\\" else " " if c.isspace() else "_" for c in text)
    return re.sub(r"(?<=[*/?])(?=[*/?])", " ", printable)


def structure(name: str, members: Sequence[Member], *more: str) -> str:
    lines = [
        f"{type_name(member.dtype)} {member.name}[{member.size}];"
        + (f" /* {comment(member.remark)} */" if member.remark else "")
        for member in members
    ]
    body = "".join(
        f"    {line}\n" for line in [*lines, *more] or ["char unused; /* C has no empty structures */"]
    )
    return f"typedef struct {{\n{body}}} {name};"


def size_in_bytes(members: Iterable[Member], nested: Iterable[Member] = ()) -> int:
    """Of a structure, which may end in another."""

    def fields(members: Iterable[Member]) -> list[tuple[str, DType, tuple[int]]]:
        return [(member.name, member.dtype, (member.size,)) for member in members]

    inner = np.dtype(fields(nested), align=True)
    return max(1, np.dtype([*fields(members), ("work", inner)], align=True).itemsize)


def _word(text: str) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", text))


def prefix_for(path: Path) -> str:
    """What the names start with. The file's own name has to stand in an #include."""
    if not re.fullmatch(r"[\w .+-]+", path.stem) or path.stem.lower() in _INCLUDED:
        raise UsageError(
            f"{path}: C cannot include a header of that name; choose a plain one, such as policy.c"
        )
    word = _word(path.stem)
    return word if word[:1].isalpha() else _word(f"policy {word}")


def _named(members: Iterable[Member]) -> list[Member]:
    """With names that are identifiers, and distinct. One in capitals could be a macro."""
    taken: dict[str, Member] = {}
    for member in members:
        word = _word(member.name)
        name = word if word[:1].isalpha() else _word(f"value {word}")
        while (
            name in taken or name in _RESERVED or name.endswith("_t") or (name.isupper() and name[-1] != "_")
        ):
            name += "_"
        taken[name] = member._replace(name=name)
    return list(taken.values())


@dataclass(frozen=True)
class Interface:
    """The members of the three public structures."""

    prefix: str
    obs: list[Member]
    action: list[Member]
    memory: list[Member]
    servos: Servos | None = None  # of a robot

    def header(self, file: str, about: Sequence[str], in_state: Sequence[Member]) -> str:
        """The text, with paragraphs about the policy, and any room to work in that is part of the state."""
        p = self.prefix
        lines = [line for text in about for line in textwrap.wrap(comment(text), 104)]
        state = "/* One agent's memory and history. Its members are private. */\n"
        state += structure(f"{p}_state", self.memory, *[f"{p}_work work;"] * bool(in_state))
        if in_state:
            remark = "/* Room to work in, too large for a stack. So keep the state off the stack too. */"
            state = f"{remark}\n{structure(f'{p}_work', in_state)}\n\n{state}"
        parts = {"obs": structure(f"{p}_obs", self.obs), "action": structure(f"{p}_action", self.action)}
        parts["robot"] = c_declarations(self.servos, p) if self.servos else ""
        text = "\n".join(f" * {line}" for line in lines)
        return _HEADER.substitute(
            parts, state=state, file=comment(file), mark=MARK, about=text, p=p, P=p.upper()
        )


def interface_of(
    prefix: str, config: AgentConfig, decision: Decision, specs: Mapping[str, TensorSpec]
) -> Interface:
    """`specs` are the inputs and outputs of the decision graph for one agent."""

    def member(name: str, tensor: str, remark: str) -> Member:
        return Member(name, specs[tensor].dtype, math.prod(specs[tensor].at(1)), tensor, remark)

    servos = servos_of(config.contract)

    def labelled(key: str, leaf: Space) -> str:
        if servos and (key in SENSORS or leaf is config.action_space):
            return SENSORS.get(key, TARGETS)
        text = whole if len(whole := space_to_text(leaf)) <= 80 else brief(leaf)
        return f"{key!r}: {text}" if key != _word(key) else text

    obs = []
    for key, leaf in leaves(config.observation_space).items():
        unused = "" if key in decision.observations else ", which the policy does not read"
        remark = labelled(key, leaf) + unused
        obs.append(Member(key, np.dtype(leaf.dtype), size_of(leaf), leaf_name("obs", key), remark))
    obs = [leaf for leaf in obs if leaf.size and leaf.dtype != np.float16]
    if "mask" in specs:
        obs.append(member("mask", "mask", "for each choice of each branch, 1 if it is allowed and 0 if not"))
    obs += [
        member(spec.name, spec.name, f"the model's input of the shape {spec.shape}")
        for spec in decision.passed
    ]
    action = [
        member(key, decision.actions[key], labelled(key, leaf))
        for key, leaf in leaves(config.action_space).items()
    ]
    action += [
        member(name, own, f"the model's output {name!r}, of the shape {specs[own].shape}")
        for name, own in decision.kept.items()
    ]
    memory = [member(f"memory{n}", f"state_in.{n}", state.name) for n, state in enumerate(decision.states)]
    return Interface(prefix, _named(obs), _named(action), memory, servos)
