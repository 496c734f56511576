"""Run the command line in this process."""

import contextlib
import io
from types import SimpleNamespace

from policyrunner.cli.main import main


def run(*arguments):
    """Returns `code`, `out` and `err`."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())
