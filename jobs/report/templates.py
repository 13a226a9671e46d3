"""The HTML files beside this one. Every value is escaped, so users' names stay text."""

from typing import Any

import jinja2

from vitrail.jobs.report import classes


def render(template: str, **values: Any) -> str:
    """Fill the named Jinja template with `values`, and return the HTML."""
    loader = jinja2.PackageLoader("vitrail.jobs", "report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.globals["limits"] = classes
    environment.filters["percent"] = lambda share: "\N{EN DASH}" if share is None else f"{100 * share:.1f}"
    environment.filters["thousands"] = "{:,}".format
    return environment.get_template(template).render(**values)
