"""What a model's metadata says of its robot, under the keys of mjlab's exporter."""

import math
from collections.abc import Mapping, Sequence

from policyrunner.agents.errors import ContractError
from policyrunner.agents.robots.declarations import Declaration, compact
from policyrunner.agents.robots.description import Body
from policyrunner.agents.robots.terms import our_name


def listed(metadata: Mapping[str, str], key: str) -> tuple[str, ...]:
    """Entries between commas, bare as mjlab writes them or as a JSON or Python list."""
    entries = metadata.get(key, "").strip().removeprefix("[").removesuffix("]").split(",")
    return tuple(name for entry in entries if (name := entry.strip().strip("\"'")))


def named_joints(metadata: Mapping[str, str], body: Body) -> tuple[str, ...]:
    """The joints that the metadata lists. A scene puts "robot/" ahead of the names of what it attaches."""
    by_stem = {joint.rpartition("/")[2]: joint for joint in body.joints}
    names = listed(metadata, "joint_names")
    return tuple(
        name if name in body.joints else by_stem.get(name.rpartition("/")[2], name) for name in names
    )


def from_metadata(metadata: Mapping[str, str], body: Body) -> Declaration:
    """What the metadata of mjlab's exporter says, and of others that use its keys."""
    found = Declaration("the file's metadata")
    names, terms = named_joints(metadata, body), listed(metadata, "observation_names")
    found.refuse_tracking([*listed(metadata, "command_names"), *terms])
    keys = {
        "action_scale": "action_scale",
        "stiffness": "joint_stiffness",
        "damping": "joint_damping",
        "default_pose": "default_joint_pos",
    }
    lists = {name: _numbers(listed(metadata, key), key) for name, key in keys.items()}
    driven = _driven(names, {len(values) for values in lists.values()}, body)
    if set(lists["stiffness"]) == {1} and not any(
        lists["damping"]
    ):  # as it reads a motor, which has no gains
        lists["stiffness"] = lists["damping"] = []
    found.settings |= {"joints.model": driven or None, "robot.terms": terms or None}
    for name, values in lists.items():
        if len(values) == len(names) != len(driven):
            values = [values[names.index(joint)] for joint in driven]
        is_one = len(values) == 1 or (name == "action_scale" and len(values) == len(driven))
        found.settings[f"robot.{name}"] = compact(values) if is_one and values else values or None
    if rate := _numbers(listed(metadata, "control_rate"), "control_rate"):
        found.settings["robot.rate"] = rate[0]
    _read_term_lists(found, metadata, [our_name(term) for term in terms])
    if "phase" in terms:
        why = "the metadata names the term as mjlab's tasks do, whose phase is zero while the robot stands"
        found.assume("terms.phase.standing", 0.1, why, {"it runs on": 0})
    return found


def _driven(names: tuple[str, ...], lengths: set[int], body: Body) -> tuple[str, ...]:
    """The names less the passive joints, which mjlab leaves out of its gains and scales alone."""
    actuated = tuple(name for name in names if name in body.joints)
    unsprung = tuple(name for name in actuated if name not in body.sprung)
    return next((some for some in (actuated, unsprung) if len(some) in lengths - {0, 1, len(names)}), names)


def _read_term_lists(found: Declaration, metadata: Mapping[str, str], terms: list[str]) -> None:
    """Newer files have an entry for each term, which holds any further numbers between semicolons."""

    def entries(field: str) -> dict[str, list[float]]:
        texts = listed(metadata, key := f"observation_terms_{field}")
        if texts and len(texts) != len(terms):
            raise ContractError(
                f"the file's metadata has {len(texts)} entries in {key}, for {len(terms)} terms; correct it"
            )
        return {term: _numbers(text.split(";"), key) for term, text in zip(terms, texts, strict=False)}

    settings = found.settings
    settings |= {f"terms.{term}.scale": compact(scale or None) for term, scale in entries("scale").items()}
    clips = {term: ends for term, ends in entries("clip").items() if not all(map(math.isinf, ends))}
    settings |= {f"terms.{term}.clip": list(map(compact, ends)) for term, ends in clips.items()}
    lengths = {term: max([1.0, *steps]) for term, steps in entries("history_length").items()}
    lengths = {term: int(steps) if steps.is_integer() else steps for term, steps in lengths.items()}
    if len(set(lengths.values())) == 1:
        settings["robot.history"] = max(lengths.values())
    else:
        settings |= {f"terms.{term}.history": steps for term, steps in lengths.items()}
    if max(lengths.values(), default=1) > 1:
        flat = entries("flatten_history_dim").values()
        settings["robot.history_layout"] = "frame" if flat and not any(map(any, flat)) else "term"


def _numbers(texts: Sequence[str], key: str) -> list[float]:
    words = (text.strip().lower() for text in texts)
    try:
        return [float({"true": "1", "false": "0"}.get(word, word)) for word in words if word != "none"]
    except ValueError as error:
        raise ContractError(f"the file's metadata has no numbers in {key} ({error}); correct it") from None
