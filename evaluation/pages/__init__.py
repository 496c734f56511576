"""Answers as HTML: in a notebook, as a page of their own, and as sections of a report.

`answers.html` has a macro for each kind, and `charts` the geometry of the plots that `plots.html` draws.
"""

from pathlib import Path
from typing import Any

from policyrunner.evaluation.pages import charts
from policyrunner.evaluation.statistics.intervals import figure, percent, signed, signed_span
from policyrunner.policies.support.files import PathLike, write_file

_HERE = Path(__file__).parent


def render(template: Path, *, embedded: bool = False, **context: object) -> str:
    """Fill a template that may use the macros and styles of this folder."""
    from policyrunner.policies.support import pages

    helpers = {"figure": figure, "percent": percent, "signed": signed, "signed_span": signed_span}
    return pages.render(template, [_HERE], embedded=embedded, charts=charts, **helpers, **context)


class Shown:
    """An answer that a notebook shows."""

    def _page(self) -> tuple[str, str, dict[str, Any]]:
        """The answer's macro, its title, and the macro's further arguments."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return render(_HERE / "answer.html", embedded=True, answer=self)


class Page(Shown):
    """An answer that also makes a page."""

    def to_html(self, path: PathLike | None = None) -> str:
        """One page that needs no other file. It is also written to `path`, if that is given."""
        page = render(_HERE / "answer.html", answer=self)
        if path is not None:
            write_file(path, page)
        return page
