"""The entry point: gathers the commands, and turns errors and warnings into plain messages."""

import functools
import re
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from policyrunner import __version__
from policyrunner.cli import model_commands, scoring_commands, study_commands
from policyrunner.cli.output import note, retire_stdout
from policyrunner.cli.termination import interrupting_on_sigterm
from policyrunner.policies.support import startup

INTERRUPTED = 130
_GYMNASIUM_DRESS = re.compile(r"\x1b\[\d+m(WARN: )?")  # its warnings come in colour
_COMMANDS = {  # in the order of the help, which is that in which a new user needs them
    "inspect": model_commands.inspect_command,
    "check": model_commands.check_command,
    "eval": scoring_commands.eval_command,
    "diagnose": scoring_commands.diagnose_command,
    "verify": model_commands.verify_command,
    "pack": model_commands.pack_command,
    "compare": study_commands.compare_command,
    "robustness": study_commands.robustness_command,
    "tournament": study_commands.tournament_command,
    "sweep": study_commands.sweep_command,
    "report": study_commands.report_command,
    "bench": model_commands.bench_command,
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"policyrunner {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run trained reinforcement-learning policies from checkpoints and ONNX files.

    Exit codes: 0 fine; 1 a check or threshold failed; 2 bad input or usage; 130 interrupted; 143 terminated.
    """


def build_app() -> typer.Typer:
    """The application, with all its commands."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name, command in _COMMANDS.items():
        app.command(name)(command)
    return app


def _run(arguments: list[str] | None) -> None:
    group: Any = typer.main.get_command(build_app())
    for command in (group, *group.commands.values()):
        for parameter in command.get_params(typer.Context(command)):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""  # a switch takes no value, yet the help would show <bool>
    group(arguments, prog_name="policyrunner")


def _warning_printer() -> Callable[..., None]:
    """A `showwarning` that says each thing once, though every episode's new env may repeat it."""
    tell = functools.cache(note)
    return lambda message, *_, **__: tell(f"warning: {_GYMNASIUM_DRESS.sub('', str(message))}")


def main(arguments: list[str] | None = None) -> None:
    """Run one command and exit with its code. Without `arguments`, it is the process's whole work."""
    if arguments is None:
        startup.own_process()
    try:
        with interrupting_on_sigterm(), warnings.catch_warnings():
            warnings.showwarning = _warning_printer()
            _run(arguments)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        from policyrunner.tensors.errors import PolicyRunnerError

        if not isinstance(error, PolicyRunnerError):
            raise
        note(f"error: {error}")
        sys.exit(error.exit_code)
    finally:
        if arguments is None:
            retire_stdout()
