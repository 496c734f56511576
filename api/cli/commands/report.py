"""`policyrunner report`."""

from pathlib import Path
from typing import Annotated

import typer

from policyrunner.cli import options
from policyrunner.cli.output import show, stdout_to_stderr


def command(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="SOURCE...", help="Sweep databases, or result files.", show_default=False),
    ],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    as_json: options.Json = False,
) -> None:
    """Write one self-contained HTML page from a sweep's database or from result files."""
    with stdout_to_stderr():
        from policyrunner.evaluation.report import write_report

        report = write_report(sources, out)
    show(report, as_json)
