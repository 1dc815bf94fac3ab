"""A Stan program with its data: what a model family hands to the core."""

import json
import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jinja2
import numpy as np

from bsem_stan._types import Array


@dataclass(frozen=True, kw_only=True)
class Program:
    """Everything that an engine needs to sample one model on one data set.

    Attributes:
        code: The Stan text. It holds no user's name and no value from the data, so
            one compiled binary serves many data sets.
        data: The values of its data block, `likelihood_power` among them.
        inits: Starting values for every parameter. With several sets, the chains
            start around the highest mode that any of them leads to.
        start_at_mode: Whether a normal approximation at the mode describes the
            posterior. It does not where group effects are parameters, for example.
        inv_metric: The unconstrained parameters' rough posterior variances, where the family
            knows them. The chains then start around the first of `inits`, with no search.
        costly: Whether a gradient costs so much that sampling should begin with a shorter run.
        dense_up_to: The most parameters for which a dense metric repays its cost. It is
            higher where many parameters move together along straight lines.
        walled: Whether the prior is cut down to a region by rejecting what lies outside.
        plain: Where the coordinates suit only a posterior that the data dominate, the
            same model in coordinates that suit the prior too.
    """

    code: str
    data: Mapping[str, Any]
    inits: tuple[Mapping[str, Any], ...]
    start_at_mode: bool = True
    inv_metric: Array | None = None
    costly: bool = False
    dense_up_to: int = 250
    walled: bool = False
    plain: "Program | None" = None

    def powered(self, power: float) -> "Program":
        """Return the program with its likelihood raised to `power`; 0 leaves the prior.

        All powers share their coordinates, which need not be those of this program.
        """
        base = self.plain or self
        data = {**base.data, "likelihood_power": float(power)}
        return replace(base, data=data, inv_metric=None)


def plain_values(value: Any) -> Any:
    """Return `value` as JSON holds it for Stan: arrays as lists, infinities as "Inf"."""
    if isinstance(value, Mapping):
        return {key: plain_values(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        finite = value.dtype.kind != "f" or np.isfinite(value).all()
        listed = (value.astype(int) if value.dtype.kind == "b" else value).tolist()
        return listed if finite else plain_values(listed)
    if isinstance(value, list | tuple):
        return [plain_values(item) for item in value]
    if isinstance(value, float) and math.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    return int(value) if isinstance(value, bool) else value


def stan_json(values: Mapping[str, Any]) -> str:
    """Return data or starting values in CmdStan's JSON format."""
    return json.dumps(plain_values(values))


def comment(lines: Iterable[str]) -> str:
    """Return `lines` as a Stan comment that no character in them can end."""
    safe = (
        "".join(char if char.isprintable() else " " for char in part)
        for line in lines
        for part in line.splitlines() or [""]
    )
    wrapped = (
        piece
        for line in safe
        for piece in textwrap.wrap(line, 77, subsequent_indent="      ", break_on_hyphens=False)
        or [""]
    )
    return "".join(f"// {line}".rstrip() + "\n" for line in wrapped)


def statement(text: str, indent: int, width: int = 80) -> str:
    """Return a Stan statement indented, with any further lines indented by four more."""
    margin = " " * indent
    return textwrap.fill(
        text,
        width,
        initial_indent=margin,
        subsequent_indent=margin + "    ",
        break_long_words=False,
    )


@cache
def templates() -> jinja2.Environment:
    """Return the Jinja environment over `templates/`. Only HTML templates are escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bsem_stan.templates", ""),
        autoescape=jinja2.select_autoescape(["html.j2"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["statement"] = statement
    return environment


def render(template: str, **context: Any) -> str:
    """Return the text of a template, such as "sem/sem.stan.j2"."""
    return templates().get_template(template).render(**context)
