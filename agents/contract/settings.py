"""Reading what users say about a contract: TOML files, mappings and "key=value" settings."""

import contextlib
import functools
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import msgspec
from gymnasium import spaces

from policyrunner.agents.contract import METADATA_KEY, SPACES, VERSION, Action, Contract, Input, Part
from policyrunner.agents.contract.robot import Term
from policyrunner.agents.errors import ContractError
from policyrunner.agents.spaces import Space, space_from_text
from policyrunner.policies.compat import tomllib
from policyrunner.policies.policy import Policy
from policyrunner.policies.support.files import PathLike, check_version, decode, parse_toml, read_bytes
from policyrunner.tensors.errors import FileError, did_you_mean

_Source: TypeAlias = Contract | PathLike | Mapping[str, Any] | None
ContractLike: TypeAlias = _Source | Sequence[_Source]

_SECTIONS = ("inputs", "action", "mask", "joints", "network", "robot", "terms")
_FIELDS = "|".join(name for part in typing.get_args(Part) for name in part.__struct_fields__)
# A setting is a key and "=". Any other string is a path, even with "=" in it, as in lr=0.1/contract.
_SETTING = re.compile(rf"\s*(({'|'.join(_SECTIONS)})\.([^=]*\.)?({_FIELDS})|{'|'.join(SPACES)})\s*=")
_MISTYPED_SETTING = re.compile(rf"[^=]*=|({'|'.join(_SECTIONS + SPACES)})(\.|$)")
_MAX_DEPTH = 32
_START = "`policyrunner check --write-contract FILE` writes a start"
_NO_TEXT = re.compile("[\ud800-\udfff]")  # what Python makes of such bytes in a command line


def read_overrides(given: ContractLike) -> Contract:
    """The partial contract that a `contract=` argument amounts to, without reasons. Later entries win.

    Fields and values are checked here; names of tensors and leaves only once the model is known.

    >>> read_overrides(["action.decode=clip", {"action": {"output": "mu"}}]).settings()
    {'action.output': 'mu', 'action.decode': 'clip'}
    """
    contract = Contract()
    for source in _sources(given):
        contract = contract.overridden(_read(source))
    return contract


def contract_files(given: ContractLike) -> list[PathLike]:
    """The files among a `contract=` argument."""
    texts = [source for source in _sources(given) if isinstance(source, str | os.PathLike)]
    return [source for source in texts if not _has_form(source, _SETTING)]


def parse_contract(text: str, where: str) -> Contract:
    """A contract from TOML text, such as a file's or a model's metadata. `where` names it in errors."""
    return contract_from(_toml(text, where), where)


def own_contract(policy: Policy) -> Contract:
    """The contract in a policy's metadata, or an empty one."""
    text = policy.metadata.get(METADATA_KEY)
    return parse_contract(text, f"{policy.name}, metadata {METADATA_KEY!r}") if text else Contract()


def _toml(text: str, where: str) -> dict[str, Any]:
    try:
        return parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise ContractError(f"{where}: this is not TOML ({error}); {_START}") from None


def _sources(given: ContractLike) -> list[object]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _read(source: object) -> Contract:
    if source is None:
        return Contract()
    if isinstance(source, Contract):
        whole = {key: getattr(source, key) for key in SPACES}  # as they are: text drops some entries
        return contract_from(source.settings() | whole, "contract")
    if isinstance(source, Mapping):
        return contract_from(source, "contract")
    if isinstance(source, str | os.PathLike):
        return _read_setting(str(source)) if _has_form(source, _SETTING) else _read_file(source)
    raise ContractError(
        f"contract: got a {type(source).__name__}; give a Contract, a TOML file, a mapping or 'key=value'"
    )


def _has_form(source: PathLike, form: re.Pattern[str]) -> bool:
    return isinstance(source, str) and bool(form.match(source)) and not source.lower().endswith(".toml")


def _read_setting(text: str) -> Contract:
    key, equals, value = text.partition("=")
    if not equals:
        raise ContractError(f"setting {text!r} has no value; write it as {text}=VALUE")
    return contract_from({key.strip(): value.strip()}, "contract")


def _read_file(path: PathLike) -> Contract:
    try:
        data = read_bytes(path, "contract")
    except FileError:
        if _has_form(path, _MISTYPED_SETTING):
            _read_setting(str(path))  # raises the more helpful error, such as that a key is misspelt
        raise
    where = os.fspath(path)
    if not (stated := _toml(decode(data, where), where)):  # as a failed copy or a redirection leaves it
        raise ContractError(f"{where}: the contract file is empty; leave it out, or fill it: {_START}")
    return contract_from(stated, where)


def contract_from(data: Mapping[str, Any], where: str) -> Contract:
    """The contract that nested or dotted keys amount to. `where` names them in errors."""
    check_version(where, "contract", data.get("version", VERSION), VERSION)
    contract = Contract()
    try:
        for key, value in _flatten({k: v for k, v in data.items() if k not in ("version", "reasons")}):
            _apply(contract, key, value)
    except ContractError as error:
        raise ContractError(f"{where}: {error}") from None
    return contract


def _flatten(data: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if len(path) > _MAX_DEPTH:
        raise ContractError(f"tables are nested over {_MAX_DEPTH} deep; flatten them")
    for name, value in data.items():
        if isinstance(value, Mapping) and not isinstance(value, spaces.Space):
            yield from _flatten(value, (*path, str(name)))
        elif value is not None:
            yield ".".join((*path, str(name))), value


def _apply(contract: Contract, key: str, value: Any) -> None:
    if isinstance(value, str) and _NO_TEXT.search(key + value):
        raise ContractError(f"{key!r} or its value holds a byte that is not UTF-8 text; type it again")
    if key in SPACES:
        setattr(contract, key, _space(key, value))
        return
    # No field has a dot, so whatever lies between the section and the field is a name, dots and all.
    section, _, rest = key.partition(".")
    name, _, field = rest.rpartition(".")
    part = _part(contract, key, section, re.sub(r"""^(["'])(.*)\1$""", r"\2", name))
    types = _field_types(type(part))
    if field not in types:
        raise ContractError(f"{key!r} is no setting; {did_you_mean(field, types)}")
    setattr(part, field, _convert(key, value, types[field]))


@functools.cache
def _field_types(kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {found.name: found.type for found in msgspec.structs.fields(kind)}


def _space(key: str, value: object) -> Space:
    try:
        return value if isinstance(value, spaces.Space) else space_from_text(str(value))
    except ContractError as error:
        raise ContractError(f"{key}: {error}") from None


def _part(contract: Contract, key: str, section: str, name: str) -> Part:
    if section == "inputs":
        if not name:
            raise ContractError(f"{key!r} is no setting; write inputs.TENSOR.FIELD, as in inputs.obs.scale")
        return contract.inputs.setdefault(name, Input())
    if section == "terms":
        if not name:
            raise ContractError(f"{key!r} is no setting; write terms.TERM.FIELD, or list them as robot.terms")
        return contract.terms.setdefault(name, Term())
    if section == "action":
        return contract.action.setdefault(name, Action())
    if section in _SECTIONS and not name:
        return cast(Part, getattr(contract, section))
    common = [f"action.{field}" for field in Action.__struct_fields__] + ["mask.use", "mask.key"]
    close = did_you_mean(section, _SECTIONS + SPACES)
    if close.endswith("?") and section not in _SECTIONS:
        raise ContractError(f"{key!r} is no setting, as there is no section {section!r}; {close}")
    common += ["joints.model", "joints.env", "network.activation"]
    common += [f"robot.{field}" for field in contract.robot.__struct_fields__]
    meant = next((each for each in common if each.endswith(f".{key}")), key)  # its section was left out
    raise ContractError(f"{key!r} is no setting; {did_you_mean(meant, common)}")


def _convert(key: str, value: Any, kind: Any) -> Any:
    for reading in _readings(value.tolist() if hasattr(value, "tolist") else value):
        with contextlib.suppress(msgspec.ValidationError, UnicodeError):
            return msgspec.convert(reading, kind, strict=False)
    wanted = typing.get_args(kind)[0]
    if typing.get_origin(wanted) is typing.Literal:
        remedy = did_you_mean(str(value), typing.get_args(wanted))
    else:
        remedy = f"give {_describe(wanted)}"
    raise ContractError(f"{key} cannot be {repr(value)[:80]}; {remedy}")


def _readings(value: Any) -> Iterator[Any]:
    """What a value may mean, in order: the command line has only text, and tensors have names like 170."""
    if not isinstance(value, str):
        yield from (value, [value], *([str(value)] if type(value) is int else []))
        if isinstance(value, list) and all(type(item) in (int, str) for item in value):
            yield list(map(str, value))
    elif value.strip().lower() != "null":  # msgspec would read it as "not set"
        with contextlib.suppress(ValueError, RecursionError):
            if value.startswith(("[", '"', "'")):
                yield from _readings(tomllib.loads(f"value = {value}")["value"])
        yield value
        yield [item.strip() for item in value.strip("[]()").split(",") if item.strip()]
        with contextlib.suppress(ValueError, ZeroDivisionError):
            above, _, below = value.partition("/")  # such as 1/255
            yield float(above) / float(below or 1)


def _describe(kind: Any) -> str:
    if typing.get_origin(kind) is typing.Union:
        return _describe(typing.get_args(kind)[0])
    if typing.get_origin(kind) is tuple:
        first, second = typing.get_args(kind)
        return f"a list{'' if second is Ellipsis else ' of two'}, each {_describe(first)}"
    if typing.get_origin(kind) is typing.Annotated:
        base, limits = typing.get_args(kind)
        if base is float:
            return "a finite number above 0" if limits.gt == 0 else "a finite number"
        return f"a whole number from {limits.ge}"
    if typing.get_origin(kind) is typing.Literal:
        return f"one of {', '.join(typing.get_args(kind))}"
    return "true or false" if kind is bool else "a name"
