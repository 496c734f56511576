"""A plan as its TOML file states it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from policyrunner.envs.options import RunOptions
from policyrunner.evaluation.studies.store import Count, CountOrZero
from policyrunner.policies.support.files import PathLike, check_version, parse_toml, read_text
from policyrunner.tensors.errors import PolicyRunnerError, did_you_mean

VERSION = 2

Text = Annotated[str, Meta(min_length=1)]
Seed = Annotated[int, Meta(ge=0, le=2**62)]
Section = TypeVar("Section", bound=Struct)


class PlanError(PolicyRunnerError):
    """A plan cannot run. The message lists all that is wrong with it."""

    def __init__(self, plan: PathLike, problems: list[str]) -> None:
        problems = list(dict.fromkeys(problems))
        listed = "".join("\n- " + problem.replace("\n", "\n  ") for problem in problems)
        many = f"{len(problems)} problems, so nothing was started:{listed}"
        super().__init__(f"{plan}: {problems[0] if len(problems) == 1 else many}")


class Models(Struct, frozen=True):
    """Checkpoints that share a path pattern. The other settings may use the pattern's fields."""

    path: Text
    method: Text | None = None
    normalize: Text | None = None
    contract: Text | None = None
    set: list[Text] = []
    envs: Annotated[list[Text], Meta(min_length=1)] | None = None


class Env(Struct, frozen=True):
    """An env, and how its episodes are played."""

    id: Text
    name: Text | None = None
    kwargs: dict[str, Any] = {}
    wrappers: list[Text] = []
    atari: bool = False
    episodes: Count | None = None
    max_steps: Count | None = None
    reuse_envs: bool = False
    info_keys: list[Text] = []
    score_range: tuple[float, float] | None = None

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def options(self) -> RunOptions:
        """How the env is made and stepped."""
        stated = {key: value for key, value in msgspec.structs.asdict(self).items() if value is not None}
        return RunOptions.among(stated | {"env_kwargs": self.kwargs})


class PlanOptions(Struct, frozen=True):
    """Ways to drive an agent. Every combination is played."""

    deterministic: Annotated[list[bool], Meta(min_length=1)] = msgspec.field(default_factory=lambda: [True])
    backend: Annotated[list[Text], Meta(min_length=1)] = msgspec.field(default_factory=lambda: ["auto"])


class Plan(Struct, frozen=True):
    """Models × envs × options × episodes."""

    models: Annotated[list[Models], Meta(min_length=1)]
    envs: Annotated[list[Env], Meta(min_length=1)] = []  # if left out, those that the models name
    options: PlanOptions = PlanOptions()
    episodes: Count = 100
    seed: Seed = 0
    rescore: CountOrZero | None = None
    race: bool = False
    timeout: Annotated[float, Meta(gt=0, le=10**6)] | None = None
    database: Text | None = None
    version: int = VERSION


def read_plan(path: PathLike) -> Plan:
    """The plan in a file, or an error that lists every unknown key and unfit value."""
    return parse_plan(read_text(path, "plan"), str(path))


def parse_plan(text: str, where: str) -> Plan:
    """The plan in a TOML text."""
    try:
        data = parse_toml(text)
    except (ValueError, RecursionError) as error:
        bad_escape = re.search(r"Unescaped|hex value|Escaped character", str(error))
        hint = "write paths in 'single quotes' or with /" if bad_escape else "docs/sweeps.md shows a plan"
        raise PlanError(where, [f"this is not valid TOML: {error}; {hint}"]) from None
    check_version(where, "plan", data.get("version", VERSION), VERSION)

    problems: list[str] = []
    for key, kind, main in (("models", Models, "path"), ("envs", Env, "id")):
        if key in data:
            tables = [{main: item} if isinstance(item, str) else item for item in _listed(data[key])]
            read = [_convert(table, kind, f"{key}[{i}].", problems) for i, table in enumerate(tables)]
            data[key] = [section or kind("?") for section in read]
    if isinstance(options := data.get("options"), dict):
        data["options"] = _convert(options, PlanOptions, "options.", problems) or PlanOptions()
    plan = _convert(data, Plan, "", problems)
    if plan is None or problems:
        raise PlanError(where, problems)
    return plan


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _takes_list(kind: Any) -> bool:
    """Wherever a list is expected, one value stands for a list of it."""
    origin = get_origin(kind)
    return origin is list or (origin in (Annotated, Union) and _takes_list(get_args(kind)[0]))


def _convert(table: object, kind: type[Section], place: str, problems: list[str]) -> Section | None:
    """Convert key by key, since msgspec stops at the first fault and a user wants them all."""
    if not isinstance(table, Mapping):
        problems.append(f"{place.rstrip('.')}: expected a string or a table, got {table!r}")
        return None
    before = len(problems)
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    values = {}
    for key, value in table.items():
        try:
            wanted = fields[key].type
            values[key] = msgspec.convert(_listed(value) if _takes_list(wanted) else value, wanted)
        except KeyError:
            problems.append(f"{place}{key}: unknown key; {_remedy(key, kind)}")
        except msgspec.ValidationError as error:
            expected = re.sub(r"`| \| null|, got .*| - at .*", "", str(error))
            problems.append(f"{place}{key}: {expected[0].lower()}{expected[1:]}, got {value!r}")
    problems += [
        f"{place}{key}: this key is missing; add it"
        for key, field in fields.items()
        if field.required and key not in table
    ]
    return kind(**values) if len(problems) == before else None


_PLACES: dict[type[Struct], str] = {
    Plan: "at the top of the file, above every table",
    Models: "under [[models]]",
    Env: "under [[envs]]",
    PlanOptions: "under [options]",
}


def _remedy(key: str, kind: type[Struct]) -> str:
    homes = [place for other, place in _PLACES.items() if key in other.__struct_fields__]
    return f"it belongs {homes[0]}" if homes else did_you_mean(key, kind.__struct_fields__)
