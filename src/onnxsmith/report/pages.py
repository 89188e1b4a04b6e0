"""Fill a page's template. Whatever is put in stays text."""

from functools import cache

import jinja2
from rich.filesize import decimal

from onnxsmith.errors import visible
from onnxsmith.quantities import format_figure


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("onnxsmith.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,  # not our markup
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": format_figure, "size": decimal, "count": "{:,}".format}
    return environment
