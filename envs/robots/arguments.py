"""The arguments of a robot's env, other than its servos."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Meta

from policyrunner.envs.errors import EnvError
from policyrunner.tensors.errors import did_you_mean

_Amount: TypeAlias = Annotated[float, Meta(ge=0, le=1e6)]
_Seconds: TypeAlias = Annotated[float, Meta(ge=1e-5, le=1e9)]
_Signed: TypeAlias = Annotated[float, Meta(ge=-1e6, le=1e6)]
_Command: TypeAlias = tuple[_Signed, _Signed, _Signed]

_COMMAND = "three numbers, for forward, sideways and turn, as in 'command=(0.5, 0, 0)'"


class Conditions(msgspec.Struct, frozen=True, kw_only=True):
    """The task and the world. Units are SI, and None keeps what the MJCF has."""

    command: _Command | None = None  # or else it is drawn from the ranges
    command_ranges: tuple[tuple[float, float], ...] = ((0.5, 0.5), (0.0, 0.0), (0.0, 0.0))
    duration: _Seconds = 20.0
    max_episode_steps: Annotated[int, Meta(ge=1)] | None = None  # in place of `duration`
    noise: _Amount = 0.02  # the most that a joint starts away from the default pose
    sensors: tuple[str, ...] = ()
    friction: _Amount | None = None
    added_mass: _Signed = 0.0
    push: _Amount = 0.0  # the speed that each adds to the base
    push_interval: _Seconds = 4.0
    latency: Annotated[float, Meta(ge=0, le=10)] = 0.0
    stiffness_scale: _Amount = 1.0
    damping_scale: _Amount = 1.0
    armature: _Amount | None = None
    joint_damping: _Amount | None = None
    timestep: _Seconds | None = None

    def steps(self, rate: float) -> int:
        """The length of an episode."""
        return self.max_episode_steps or max(1, round(self.duration * rate))

    def push_steps(self, rate: float) -> int:
        """The steps from one push to the next."""
        return max(1, round(self.push_interval * rate))


def plain(value: Any) -> Any:
    """An argument without numpy's types."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def read_conditions(arguments: Mapping[str, Any], others: Iterable[str]) -> Conditions:
    """Check the arguments. `others` are the names that the caller has taken out."""
    kinds, checked = {field.name: field.type for field in msgspec.structs.fields(Conditions)}, {}
    for name, value in arguments.items():
        if name not in kinds:
            raise EnvError(f"a robot's env has no argument {name!r}; {did_you_mean(name, [*kinds, *others])}")
        value = [value] if name == "sensors" and isinstance(value, str) else plain(value)
        try:
            checked[name] = msgspec.convert(value, kinds[name])
        except msgspec.ValidationError as error:
            remedy = f"give {_COMMAND}" if name == "command" else str(error).replace("Expected", "expected")
            raise EnvError(f"{name} cannot be {repr(value)[:80]}; {remedy}") from None
    return Conditions(**checked)


def read_command(value: Any) -> tuple[float, ...]:
    """A command, as `reset` is given one."""
    return read_conditions({"command": value}, ()).command or ()
