"""Which of a run's tensors an analysis covers."""

import bisect
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pyarrow as pa

from numscope.config.options import Count, Option, check_fields
from numscope.config.values import parse_glob, parse_span
from numscope.errors import InputError
from numscope.store.attempts import CURRENT
from numscope.store.sql.views import or_sql, query_rows, sql_text

# Whole numbers, a range, or text such as "0,10-20,500-".
Spans = int | str | Sequence[int | str] | None

_Word = Annotated[str, str.lower]
_NO_END = 10**15
# Matching a glob takes time that grows as a power of their number.
MAX_STARS = 6
MAX_SPANS = 1000
# The glob for the model itself, whose name is empty. No module can have this name.
ROOT = "."


def bounds(span: Any) -> tuple[int, int]:
    """Parse a span such as `10-20` into its first and last number."""
    low, high = parse_span(span)
    if max(low, high or 0) >= _NO_END:
        raise InputError(f"Expected numbers below 10^15, not {str(span)[:80]!r}.")
    return low, _NO_END if high is None else high


def _span(value: Any) -> str:
    low, high = bounds(value)
    return str(low) if low == high else f"{low}-{'' if high == _NO_END else high}"


def _glob(value: Any) -> str:
    glob = re.sub(r"\*+", "*", parse_glob(value))
    if glob.replace("[*]", "").count("*") > MAX_STARS:
        raise InputError(f"A glob has at most {MAX_STARS} stars. Shorten {value[:80]!r}.")
    return glob


def _spans(what: str) -> Option:
    return Option(f"{what}, such as 0,10-20,500-", int | str, MAX_SPANS, _span)


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Chooses tensors: those that match one item of every field that is given, and no `exclude`."""

    steps: Annotated[Spans, _spans("Steps")] = None
    ranks: Annotated[Spans, _spans("Ranks")] = None
    micro_batches: Annotated[Spans, _spans("Micro-batches")] = None
    layers: Annotated[Spans, _spans("Numbers of blocks")] = None
    modules: Annotated[
        Sequence[str] | None, Option("Globs on module names, such as *.mlp.*", str, 200, _glob)
    ] = None
    exclude: Annotated[
        Sequence[str] | None,
        Option("Globs on module names to leave out", str, 20_000, _glob, may_be_empty=True),
    ] = None
    components: Annotated[
        Sequence[str] | None, Option("Components, such as attention or mlp", _Word, 32)
    ] = None
    roles: Annotated[
        Sequence[str] | None, Option("Roles, such as input or grad_output", _Word, 32)
    ] = None
    attempt: Annotated[
        int | None, Option("An attempt of repeated steps. Default: each step's latest", Count)
    ] = None
    training: Annotated[
        bool | None, Option("False takes evaluation passes. Default: training, if any", bool)
    ] = None
    tensor_ids: Annotated[
        int | Sequence[int] | None, Option("Only these tensors, of any attempt", Count, 1000)
    ] = None

    def __post_init__(self) -> None:
        for name in _NUMBERED:
            value = getattr(self, name)
            if isinstance(value, range) and value.step == 1 and value:
                object.__setattr__(self, name, f"{value[0]}-{value[-1]}")
        check_fields(self)

    def __str__(self) -> str:
        given = {k: v for k, v in dataclasses.asdict(self).items() if v is not None}
        spelled_out = {
            k: ",".join(map(str, v)) if isinstance(v, tuple) else v for k, v in given.items()
        }
        return " ".join(f"{name}={value}" for name, value in spelled_out.items())


_NUMBERED = {"steps": "step", "ranks": "rank", "micro_batches": "micro_batch", "layers": "layer"}


def items(where: Filter, name: str) -> tuple[Any, ...]:
    """Return a list field of the filter, which is a tuple once it has been checked."""
    return getattr(where, name) or ()


def conditions(where: Filter) -> dict[str, dict[str, str]]:
    """Make the SQL condition of each item of each list that the filter gives."""
    found = {
        name: {s: "{} BETWEEN {} AND {}".format(column, *bounds(s)) for s in items(where, name)}
        for name, column in _NUMBERED.items()
    }
    for name, column in {"components": "component", "roles": "role"}.items():
        found[name] = {word: f"{column} = {sql_text(word)}" for word in items(where, name)}
    found["modules"] = {glob: _matches(glob) for glob in items(where, "modules")}
    if globs := items(where, "exclude"):
        names = ", ".join(sql_text("" if glob == ROOT else glob) for glob in globs)
        tests = [f"module IN ({names})", *(_matches(g) for g in globs if re.search(r"[*?[]", g))]
        found["exclude"] = {",".join(globs): f"NOT {or_sql(tests)}"}
    found["tensor_ids"] = {str(n): f"tensor_id = {n}" for n in items(where, "tensor_ids")}
    return {name: each for name, each in found.items() if each}


def _matches(glob: str) -> str:
    # A name with brackets is a glob that does not match itself.
    name, pattern = "" if glob == ROOT else glob, glob.replace("\\", "\\\\")
    return f"(module = {sql_text(name)} OR module GLOB {sql_text(pattern)})"


def condition(where: Filter, *fields: str) -> str:
    """The SQL condition of these fields of the filter, or of all its lists."""
    found = conditions(where)
    tests = (or_sql(list(found[name].values())) for name in fields or found if name in found)
    return " AND ".join(["true", *tests])


def attempt_condition(where: Filter) -> str:
    return CURRENT if where.attempt is None else f"attempt = {where.attempt}"


def step_condition(where: Filter) -> str:
    """The filter as an SQL condition on any table with an attempt, a step and a rank."""
    return f"{attempt_condition(where)} AND {condition(where, 'steps', 'ranks')}"


def covered_modules(where: Filter, modules: Iterable[str]) -> set[str]:
    """Select the modules that the filter's `modules` and `exclude` let through."""
    if not where.modules and not where.exclude:
        return set(modules)
    names = pa.table({"module": pa.array(set(modules), pa.string())})
    query = f"FROM result WHERE {condition(where, 'modules', 'exclude')}"
    return set(query_rows(names, query)["module"].to_pylist())


def covers(where: Filter, name: str, number: int) -> bool:
    """Whether a field of numbers, such as `steps`, lets this number through."""
    spans = items(where, name)
    return not spans or any(low <= number <= high for low, high in map(bounds, spans))


def reaches(where: Filter, step: int) -> bool:
    """Whether the filter covers this step or a later one."""
    return not where.steps or any(high >= step for _, high in map(bounds, items(where, "steps")))


def glob_for(module: str) -> str:
    """Make a glob for a module that survives being printed, and being read back in a list."""
    glob = re.sub(r"[*?[]|^ | $", r"[\g<0>]", module).replace(",", "?")
    return "".join(sign if sign.isprintable() else "*" for sign in glob) or ROOT


def steps_without(where: Filter, lost: Collection[int], end: int | None, kept: list[int]) -> str:
    """Write the filter's steps as text, without the `lost` ones and those from `end` on.

    Only stretches with one of the `kept` steps are named, up to the most that a filter takes.
    """
    edges = [-1, *sorted(step for step in lost if end is None or step < end)]
    edges.append(_NO_END + 1 if end is None else end)
    spans = [
        (max(low, before + 1), min(high, after - 1))
        for low, high in map(bounds, items(where, "steps") or ["0-"])
        for before, after in itertools.pairwise(edges)
    ]
    named = [
        _span(f"{low}-{'' if high == _NO_END else high}")
        for low, high in spans
        if bisect.bisect_left(kept, low) < bisect.bisect_right(kept, high)
    ]
    return ",".join(named[:MAX_SPANS])
