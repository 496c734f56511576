"""One self-contained HTML page from sweep databases and result files.

- `boards`: reads the sources into a leaderboard for each env.
- `methods`: statistics over training runs and across envs.
- `studies`: reads comparisons, tests of robustness and tournaments.
- `replay`: the command that plays an episode again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policyrunner.evaluation.pages import render
from policyrunner.evaluation.report import methods
from policyrunner.evaluation.report.boards import file_names, read_boards
from policyrunner.evaluation.report.studies import read_studies
from policyrunner.policies.support.files import PathLike, as_path, check_output, write_file
from policyrunner.policies.support.tables import short_names


@dataclass(frozen=True)
class Report:
    """Where a page was written, and how much it covers."""

    path: Path
    entries: int
    episodes: int

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data."""
        return {"path": str(self.path), "entries": self.entries, "episodes": self.episodes}

    def __str__(self) -> str:
        return f"wrote {self.path} (entries: {self.entries:,}, episodes: {self.episodes:,})"


def write_report(sources: Sequence[PathLike], out: PathLike) -> Report:
    """Write the page for any mix of databases and result files."""
    file = check_output(out, sources)
    paths = [as_path(source) for source in sources]
    boards, problems = read_boards(paths)
    rows = [row for board in boards for row in board.rows]
    entries = [row.entry for row in rows]
    winners = [winner.selection.entry for board in boards for winner in board.winners]
    winners += [rival.entry for board in boards for winner in board.winners for rival in winner.rivals]
    studies = read_studies(file_names(paths))
    scored = [*entries, *(entry for _, played in studies for entry, _ in played)]
    report = Report(file, len(scored), sum(entry.episodes for entry in scored))
    page = render(
        Path(__file__).with_name("report.html"),
        sources=list(file_names(paths).values()),
        model_names=short_names(entry.label for entry in [*entries, *winners, *problems]),
        method_names=methods.short_method_names(entries),
        report=report,
        envs=len({board.name for board in boards} | {played[0][0].env for _, played in studies}),
        boards=boards,
        problems=problems,
        studies=[answer for answer, _ in studies],
        methods=methods,
    )
    write_file(file, page, sources)
    return report
