"""The entry point: gathers the commands, and turns errors and warnings into plain messages."""

import importlib
import os
import pkgutil
import sys
import warnings
from typing import Annotated

import typer

from policyrunner import __version__
from policyrunner.cli import commands
from policyrunner.cli.output import note

INTERRUPTED = 130


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"policyrunner {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run trained reinforcement-learning policies from ONNX files.

    Exit codes: 0 fine; 1 a check or threshold failed; 2 bad input or usage; 130 interrupted.
    """


def build_app() -> typer.Typer:
    """The application, with a command for each module of `commands`."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_root)
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name)(importlib.import_module(f"{commands.__name__}.{module.name}").command)
    return app


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    note(f"warning: {message}")


def main(arguments: list[str] | None = None) -> None:
    """Run one command and exit with its code."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            build_app()(arguments, prog_name="policyrunner")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        from policyrunner.tensors.errors import PolicyRunnerError

        if not isinstance(error, PolicyRunnerError):
            raise
        note(f"error: {error}")
        sys.exit(error.exit_code)
