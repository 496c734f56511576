"""Paths in a plan: globs whose `{fields}` are read from each match, and filled into other settings."""

import glob
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from policyrunner.policies.limits import Limits
from policyrunner.policies.readers.baselines import names_baseline
from policyrunner.policies.readers.hub import Repository, address_of
from policyrunner.policies.support.files import as_path
from policyrunner.tensors.errors import UsageError, did_you_mean

_FIELD = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)
_TOKEN = re.compile(r"\{[A-Za-z_]\w*\}|(?<![^/])\*\*/|\*+|\[!?[^]/!{][^]/{]*\]|.", re.DOTALL | re.ASCII)
_STEPS = re.compile(r"(?<=_)[0-9]{1,18}(?=_steps(\.\w+)?$)")
_BUILT_IN = ("dir", "stem")
_MOST_WILDCARDS = 12  # matching backtracks, so its time grows with a power of their number


class Match(NamedTuple):
    """A file, and what its path says."""

    path: Path
    name: str  # the path as the plan would write it
    family: str  # the same, with `{run}`, `{step}` and the fields that choose the env left open
    fields: dict[str, str]  # the pattern's own, `dir` (the file's folder) and `stem` (its bare name)
    is_baseline: bool = False  # then `name` is "random" or `module:function`, and there is no file


def portable(path: str) -> str:
    """A path as written in a plan, with forward slashes."""
    if control := re.search(r"[\x00-\x1f]", path):
        raise UsageError(
            f"{path!r} holds the control character {control[0]!r}; in double quotes a backslash starts an "
            "escape, so write Windows paths in 'single quotes' or with forward slashes"
        )
    return path.replace("\\", "/")


def locate(path: str, folder: Path) -> Path:
    """Where a path with forward slashes leads from the plan's folder."""
    return Path(os.path.abspath(folder / as_path(path)))


def fields_of(template: str) -> list[str]:
    """The fields that a pattern or a setting names."""
    return _FIELD.findall(template)


def check_fields(template: str, pattern: str) -> None:
    """Refuse a setting that names a field which the pattern does not give."""
    known = dict.fromkeys([*fields_of(pattern), *_BUILT_IN])
    for field in fields_of(template):
        if field not in known:
            raise UsageError(f"the path {pattern!r} has no field {{{field}}}; {did_you_mean(field, known)}")


def fill(template: str, fields: Mapping[str, str]) -> str:
    """A setting with its fields filled in."""
    return _FIELD.sub(lambda found: fields[found[1]], template)


def find(pattern: str, folder: Path, env_fields: Collection[str] = ()) -> list[Match]:
    """The files and run folders that fit a pattern, in natural order (`9` before `10`)."""
    if taken := set(_BUILT_IN).intersection(fields_of(pattern)):
        raise UsageError(f"{{{min(taken)}}} is filled in for every file; call this field something else")
    if address := address_of(pattern):  # pinned, so that a push cannot change a sweep that is under way
        pinned = Path(str(Repository(address, Limits.from_environment()).pinned))
        return [
            _with_step(Match(pinned, pattern, pattern, _built_in(Path(address.path or address.repository))))
        ]
    if os.path.exists(literal := locate(pattern, folder)):
        return [_with_step(Match(literal, pattern, pattern, _built_in(literal)))]
    if names_baseline(pattern):
        return [Match(literal, pattern, pattern, _built_in(literal), is_baseline=True)]
    pattern = as_path(pattern).as_posix()
    expression, names = _expression(pattern), fields_of(pattern)
    paths = glob.glob(_FIELD.sub("?*", pattern), root_dir=folder, recursive=True)
    found = [expression.fullmatch(path.replace(os.sep, "/")) for path in sorted(set(paths), key=_natural)]
    matches = [_match(fit, names, folder, {"run", "step", *env_fields}) for fit in found if fit]
    return [_with_step(each) for each in matches if not os.path.isdir(each.path) or _is_run_folder(each.path)]


def _is_run_folder(path: Path) -> bool:
    """A run holds its models as zips. Other folders that a pattern happens to match are passed over."""
    return os.path.isdir(path) and any(path.glob("*.zip"))


def _with_step(match: Match) -> Match:
    """Where the pattern has no `{step}`, a name such as rl_model_1000_steps.zip gives it."""
    if "step" in match.fields or not (found := _STEPS.search(match.family)):
        return match
    family = _STEPS.sub("{step}", match.family)
    return match._replace(family=family, fields=match.fields | {"step": found[0]})


def _match(fit: re.Match[str], names: list[str], folder: Path, left_open: set[str]) -> Match:
    path, family = Path(os.path.abspath(folder / fit[0])), fit[0]
    for group, name in reversed(list(enumerate(names, 1))):
        if name in left_open:
            family = f"{family[: fit.start(group)]}{{{name}}}{family[fit.end(group) :]}"
    return Match(path, fit[0], family, fit.groupdict() | _built_in(path))


def _built_in(path: Path) -> dict[str, str]:
    return {"dir": path.parent.as_posix(), "stem": path.name if os.path.isdir(path) else path.stem}


def _natural(path: str) -> list[str]:
    return [*(part.zfill(30) if part.isdigit() else part for part in re.split(r"(\d+)", path)), path]


def _expression(pattern: str) -> re.Pattern[str]:
    """The regular expression that reads fields from the paths which the glob has found: a group for each."""
    if len(re.findall(r"\*+|\{", pattern)) > _MOST_WILDCARDS:
        raise UsageError(f"{pattern!r} has over {_MOST_WILDCARDS} wildcards and fields; use fewer")
    parts: list[str] = []
    for token in _TOKEN.findall(pattern):
        if field := _FIELD.fullmatch(token):
            # A step is a whole number: a wildcard beside it must not take some of its digits.
            body = "(?<![0-9])[0-9]{1,18}(?![0-9])" if field[1] == "step" else "[^/]+"
            group = f"(?P<{field[1]}>{body})"
            parts.append(f"((?P={field[1]}))" if group in parts else group)
        elif token == "**/":
            parts.append("(?:.*/)?")
        elif token.startswith("*"):
            parts.append("[^/]*?" if token == "*" else ".*?")
        else:
            parts.append("[^/]" if token == "?" or len(token) > 1 else re.escape(token))
    return re.compile("".join(parts), re.DOTALL | (re.IGNORECASE if os.name == "nt" else 0))
