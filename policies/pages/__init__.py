"""Self-contained HTML pages: one look, no network, and every value escaped."""

import base64
import hashlib
from pathlib import Path

import jinja2

from policyrunner import __version__

_HERE = Path(__file__).parent


def render(template: Path, **context: object) -> str:
    """Fill a template that extends `base.html`. It may include the files that lie beside it.

    `base.html` has the blocks `title`, `subtitle`, `style` and `body`, and `macros.html` has folding
    sections, figures and bars. A button of class `copy` copies its table row or its section, and a click
    on a heading of a `table.sortable` sorts by that column (by a cell's `data-value`, if it has one).
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, _HERE]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # The page's policy lets this one script run and no other, should text ever get past the escaping.
    script = environment.get_template("page.js").render()
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(version=__version__, script_hash=script_hash)
    return environment.get_template(template.name).render(context)
