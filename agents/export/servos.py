"""What a packed controller says of the servos that it drives: their names, gains, default pose and rate."""

from collections.abc import Iterable

import numpy as np
from msgspec import structs

from policyrunner.agents.contract import Contract
from policyrunner.agents.contract.robot import Robot
from policyrunner.agents.robots.description import Servos, servos_of

SENSORS = {
    "orientation": "the base's unit quaternion: w, x, y, z",
    "angular_velocity": "of the base, in its own frame, in rad/s",
    "linear_velocity": "of the base, in its own frame, in m/s",
    "joint_positions": "in rad or m, in the order of the joints' names",
    "joint_velocities": "in rad/s or m/s, in the same order",
    "command": "forward and sideways in m/s, and the turn in rad/s",
}
TARGETS = "each joint's target, in the order of the joints' names"

_SPENT = ("joint", "observation_names", "observation_terms", "action_scale")  # now steps of the graph


def with_servos(own: Contract, source: Contract) -> Contract:
    """A packed file's own contract, with all that an env needs to run the source's robot."""
    if (servos := servos_of(source)) is None:
        return own
    for fed in own.inputs.values():
        if fed.role == "observation":
            fed.joints_at = (0,) if fed.keys in (("joint_positions",), ("joint_velocities",)) else ()
    robot = Robot(
        default_pose=servos.default_pose,
        stiffness=servos.stiffness,
        damping=servos.damping,
        rate=servos.rate,
        command_ranges=source.robot.command_ranges,
    )
    return structs.replace(own, robot=robot)


def with_servo_metadata(metadata: dict[str, str], source: Contract) -> dict[str, str]:
    """The same for other programs, as lists between commas under the keys that mjlab uses."""
    if (servos := servos_of(source)) is None:
        return metadata
    lists: dict[str, Iterable[object]] = {
        "joint_names": servos.joints,
        "joint_stiffness": servos.stiffness,
        "joint_damping": servos.damping,
        "default_joint_pos": servos.default_pose,
        "control_rate": [servos.rate],
    }
    kept = {key: text for key, text in metadata.items() if not any(word in key for word in _SPENT)}
    return kept | {key: ",".join(map(str, values)) for key, values in lists.items()}


def c_declarations(servos: Servos, prefix: str) -> str:
    """A part of a header."""
    p, P = prefix, prefix.upper()

    def array(kind: str, name: str, items: Iterable[str], per_line: int) -> str:
        listed = list(items)
        rows = (", ".join(listed[start : start + per_line]) for start in range(0, len(listed), per_line))
        body = "".join(f"    {row},\n" for row in rows)
        return f"static const {kind} {p}_{name}[{P}_JOINTS] = {{\n{body}}};"

    lists = {"stiffness": servos.stiffness, "damping": servos.damping, "default_pose": servos.default_pose}
    lines = [
        f"/* Call {p}_act {P}_RATE_HZ times a second. Until the next call, each joint's servo applies",
        " *     stiffness * (target - position) - damping * velocity",
        " * in SI units. Start from the default pose. The base's x is forward, and its z is up. */",
        f"#define {P}_RATE_HZ {_float(servos.rate)}",
        f"#define {P}_JOINTS {len(servos.joints)}",
        array("char *const", "joint_names", map(_string, servos.joints), 1),
        *(array("float", name, map(_float, values), 8) for name, values in lists.items()),
    ]
    return "\n".join(lines) + "\n\n"


def _float(value: float) -> str:
    return f"{np.float32(value)!s}f"


def _string(text: str) -> str:
    """Any text as a literal. All but plain letters is spelt in octal, which leaves no quote or trigraph."""
    plain = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode()
    )
    return f'"{"".join(plain)}"'
