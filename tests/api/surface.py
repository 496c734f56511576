"""The public surface, written out as the API reference.

After a deliberate addition: `python -m tests.api.surface > docs/api.md`. A line that changes or goes away in
the diff may break users' programs.
"""

import dataclasses
import functools
import importlib
import inspect
import json
import tempfile
import typing
import warnings
from pathlib import Path

import typer

from policyrunner.cli.main import build_app
from tests.evaluation.games import hand
from tests.evaluation.toys import saved
from tests.support import cli

CARTPOLE = Path(__file__).parents[2] / "examples" / "policies" / "cartpole.onnx"
MODULES = [
    "policyrunner",
    "policyrunner.envs.wrappers",
    "policyrunner.envs.wrappers.vector",
    "policyrunner.evaluation.statistics",
    "policyrunner.policies.backends",
    "policyrunner.policies.backends.base",
    "policyrunner.policies.backends.converter",
    "policyrunner.policies.backends.testing",
    "policyrunner.policies.graphs",
    "policyrunner.agents.conventions",
    "policyrunner.policies.onnx_backend",
]
# Modules of which only some names are promised.
CHOSEN = {
    "policyrunner.policies.backends.base": ["Backend", "Part", "Program", "Support"],
    "policyrunner.policies.backends.converter": ["ConverterBackend", "Emitter"],
    "policyrunner.policies.graphs": ["attribute", "dims", "operator_name"],
}
# Reachable, since other layers call them, but not promised.
INTERNAL = {
    "Comparison": {"of"},
    "Robustness": {"of"},
    "Tournament": {"of"},
    "Contract": {"parts", "spaces", "overridden"},
    "Draft": {"set_part", "is_packed", "problems", "warnings", "ruled_out", "offer", "offers"},
    "Limits": {"check", "error", "from_environment"},
    "Policy": {"compile_rows", "facts", "many_rows", "model", "one_row", "refuse_faults", "unranked"},
    "Result": {"from_episodes"},
}
GIVEN_BY_US = {"Aggregate", "Binding", "Difference", "Draft", "Interval", "Part", "Policy", "Result"}
INTRODUCTION = """# API reference

What this page lists keeps working in every later release: names, arguments, defaults, flags and JSON keys. \
Anything else may change. `help()` and `--help` have the full text. The page is generated, and a test holds \
it to the code.

Exit codes: 0 fine; 1 a check or threshold failed; 2 bad input or usage; 130 interrupted; 143 terminated.
"""


def summary(thing):
    text = inspect.getdoc(thing)
    assert text, f"{thing} has no docstring"
    return " ".join(text.split("\n\n")[0].split()).replace("|", "\\|")


def call(name, function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def members(kind):
    def is_public(name):
        return not name.startswith(("_", "test_", "pytest_")) and name not in INTERNAL.get(kind.__name__, ())

    ours = [base for base in kind.__mro__ if base.__module__.startswith("policyrunner")]
    fields = [name for base in reversed(ours) for name in inspect.get_annotations(base)]
    if fields := [f"`{name}`" for name in dict.fromkeys(fields) if is_public(name)]:
        yield f"- Fields: {', '.join(fields)}"
    for name in dict.fromkeys(name for base in ours for name in vars(base) if is_public(name)):
        member = inspect.getattr_static(kind, name)
        if isinstance(member, property | functools.cached_property):
            yield f"- `{name}`: {summary(member)}"
        elif inspect.isroutine(member):
            yield f"- `{call(name, getattr(kind, name))}`: {summary(getattr(kind, name))}"


def entry(name, thing, made_by_users=True):
    if not inspect.isclass(thing):
        return [f"### {name}", f"`{call(name, thing)}`", summary(thing)]
    plain = not made_by_users or issubclass(thing, BaseException) or name in GIVEN_BY_US
    signature = [] if plain else [f"`{call(name, thing)}`"]
    own = [] if "wrappers" in thing.__module__ else list(members(thing))
    return [f"### {name}", *signature, summary(thing), *(["\n".join(own)] if own else [])]


def promised(module):
    return CHOSEN.get(module) or importlib.import_module(module).__all__


def python_sections():
    listed = {}
    for module in map(importlib.import_module, MODULES):
        yield f"## {module.__name__}"
        things = {name: getattr(module, name) for name in promised(module.__name__)}
        if all(id(thing) in listed for thing in things.values()):
            home = listed[id(next(iter(things.values())))]
            yield f"{', '.join(map('`{}`'.format, things))}: the same as in `{home}`."
            continue
        listed |= dict.fromkeys(map(id, things.values()), module.__name__)
        for name, thing in things.items():
            if inspect.isfunction(thing) or (inspect.isclass(thing) and not typing.get_origin(thing)):
                yield from entry(name, thing)
                returned = getattr(thing, "__annotations__", {}).get("return")
                for answer in typing.get_args(returned) or [returned]:  # what a generator yields, or either
                    if dataclasses.is_dataclass(answer) and answer not in things.values():
                        yield from entry(answer.__name__, answer, made_by_users=False)


def json_keys(folder):
    plan = folder / "plan.toml"
    plan.write_text(f"models = {json.dumps(str(CARTPOLE))}\nenvs = 'CartPole-v1'\nepisodes = 2\n")
    fit = [CARTPOLE, "--env", "CartPole-v1"]
    players = [saved(hand(name), folder / f"{name}.onnx") for name in ("rock", "paper")]
    runs = {
        "inspect": [CARTPOLE],
        "check": fit,
        "eval": [*fit, "-n", 2],
        "diagnose": [*fit, "-n", 2, "--max-steps", 5],
        "verify": [CARTPOLE],
        "pack": [*fit, "-o", folder / "packed.onnx"],
        "compare": [CARTPOLE, *fit, "-n", 2],
        "robustness": [*fit, "-n", 2, "--max-steps", 5, "--delay", 1],
        "tournament": [*players, "--env", "tests.evaluation.games:Hands", "-n", 2, "--backend", "numpy"],
        "sweep": [plan, "--workers", 1],
        "report": [folder / "plan.sqlite", "-o", folder / "report.html"],
        "bench": [CARTPOLE, "--batch", 1, "--backend", "numpy", "--seconds", 0.01],
    }
    for name, arguments in runs.items():
        done = cli.run(name, *arguments, "--json")
        assert done.code == 0, done.err
        yield name, list(keys(json.loads(done.out)))


def keys(answer):
    for key, value in answer.items():
        inner = value[0] if isinstance(value, list) and value else None
        yield f"`{key}`" + (
            f" (each with {', '.join(map('`{}`'.format, inner))})" if isinstance(inner, dict) else ""
        )


def command_sections():
    yield "## Commands"
    commands = typer.main.get_command(build_app()).commands
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        answers = dict(json_keys(Path(folder)))
    assert answers.keys() == commands.keys()
    for name, answer in answers.items():
        words = [
            "/".join(parameter.opts) if parameter.opts[0].startswith("-") else parameter.opts[0].upper()
            for parameter in commands[name].params
        ]
        yield f"### policyrunner {name}"
        yield " ".join(commands[name].help.split("\n\n")[0].split())
        yield f"- Takes: {', '.join(f'`{word}`' for word in words)}\n- JSON keys: {', '.join(answer)}"


def reference():
    return INTRODUCTION + "\n" + "\n\n".join([*python_sections(), *command_sections()]) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
