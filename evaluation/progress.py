"""A progress bar, for terminals only."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_REDRAW_SECONDS = 0.1


@contextlib.contextmanager
def progress_bar(total: int, wanted: bool = True) -> Iterator[Callable[[], None]]:
    """Give a function to call after each of `total` episodes. The bar is on standard error."""
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("episodes", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    # No thread redraws it: a process with threads cannot fork its workers.
    with Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        row, drawn = bar.add_task("", total=total), 0.0

        def advance() -> None:
            nonlocal drawn
            bar.advance(row)
            if (now := time.monotonic()) - drawn > _REDRAW_SECONDS:
                bar.refresh()
                drawn = now

        yield advance
