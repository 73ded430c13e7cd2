"""Renders a report as one page that needs no other file, script or network."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from speechmill.base.files import atomic_output


def write_page(template: Path, out: Path, **values: Any) -> None:
    """Every value is escaped. A template can include "style.css.jinja"."""
    page = _environment(template.parent).get_template(template.name).render(**values)
    with atomic_output(out) as aside:
        aside.write_text(page, encoding="utf-8")


@cache  # It keeps the templates that it has compiled.
def _environment(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["n"] = "{:,}".format
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["duration"] = _duration
    return environment


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} h"
    return f"{hours * 60:.1f} min" if hours >= 1 / 60 else f"{hours * 3600:.1f} s"
