"""Self-contained HTML pages: one look, no network, and every value escaped."""

import base64
import hashlib
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

import jinja2

_HERE = Path(__file__).parent


def render(template: Path, folders: Sequence[Path] = (), *, embedded: bool = False, **context: object) -> str:
    """Fill a template that extends `base.html`. It may include the files that lie beside it, or in `folders`.

    `base.html` has the blocks `title`, `subtitle`, `style` and `body`, and `macros.html` has folding
    sections, figures and bars. A button of class `copy` copies its table row or its section, and a click
    on a heading of a `table.sortable` sorts by that column (by a cell's `data-value`, if it has one).
    A `.js` file with the template's name is added to the page's script.

    If it is `embedded`, the result is no page but a part of one, for a notebook.
    """
    bases = {"base.html": (_HERE / "embedded.html").read_text(encoding="utf-8")} if embedded else {}
    files = jinja2.FileSystemLoader([template.parent, *folders, _HERE])
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.DictLoader(bases), files]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # The page's policy lets this one script run and no other, should text ever get past the escaping.
    scripts = filter(Path.exists, (_HERE / "page.js", template.with_suffix(".js")))
    script = "".join(file.read_text(encoding="utf-8") for file in scripts)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    version = importlib.metadata.version("policyrunner")
    environment.globals.update(version=version, script=script, script_hash=script_hash)
    return environment.get_template(template.name).render(context)
