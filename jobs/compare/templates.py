"""The Jinja environment of the report, the study and the heat map. It escapes all that goes into a page."""

import math
import shlex

import jinja2

from steering.progress import duration


def templates(package: str = "jobs.compare") -> jinja2.Environment:
    """Return a Jinja environment that finds the package's templates, and then the report's."""
    loaders = [jinja2.PackageLoader(name, "page") for name in (package, "jobs.compare")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number_text, "duration": duration, "command": shlex.join}
    return environment


def number_text(value: float | None, form: str = ".2f") -> str:
    return format(value, form) if value is not None and math.isfinite(value) else "\N{EN DASH}"
