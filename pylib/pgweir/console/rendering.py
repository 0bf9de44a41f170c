"""The templates, which escape all that they are given."""

from functools import cache
from typing import Any

from pgweir.console import words
from pgweir.console.readers import Row
from pgweir.console.visits import REACH, Visit
from pgweir.text import headline


@cache
def _templates() -> Any:
    import jinja2  # only now, so that a Django project without it still starts

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pgweir.console"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: "" if value is None else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers: dict[str, Any] = {"words": words, "headline": headline, "REACH": REACH}
    templates.globals |= helpers
    templates.filters["zip"] = zip
    return templates


def render(template: str, visit: Visit, context: Row) -> str:
    """The HTML of the template with this file name, which gets `visit` besides the context."""
    return str(_templates().get_template(template).render(context, visit=visit))
