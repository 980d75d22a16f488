"""`numscope diff`."""

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from numscope.cli.exit_status import NO_ANSWER
from numscope.cli.options import JsonOption, StoreOption
from numscope.cli.printing import (
    print_json,
    print_next,
    print_serve,
    print_table,
    print_text,
    visible,
)
from numscope.config.user_files import expanded
from numscope.display import progress
from numscope.display.text import list_some
from numscope.errors import InputError

if TYPE_CHECKING:
    from numscope.analysis.comparison.diff.results import DiffResult, Finding

_LISTED, _LISTED_TOKENS = 8, 5
_STATUSES = {"equal": 0, "different": 1, "unknown": NO_ANSWER}


def diff(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A trace.")],
    other: Annotated[str, typer.Argument(metavar="OTHER", help="The trace to compare with.")],
    store: StoreOption = None,
    other_store: Annotated[
        str | None, typer.Option(metavar="PATH", help="OTHER's store. Default: the same.")
    ] = None,
    maps: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="FILE",
            help="A YAML or JSON file from RUN's modules to OTHER's, or one pair as "
            "module=other_module. May be repeated.",
        ),
    ] = None,
    modules: Annotated[bool, typer.Option("--modules", help="List every module too.")] = False,
    json: JsonOption = False,
) -> None:
    """Find the module where two traces part. Exits with 1 if they do, and 2 if it cannot tell.

    Example: numscope diff trainer engine
    """
    if run == other and other_store is None:
        raise InputError(
            f"Both sides are {run!r}. A second trace of a script replaces the first, so give each "
            "side its own name with `numscope run --trace --run NAME`."
        )
    pairs = {
        module: partner for given in maps or () for module, partner in _read_map(given).items()
    }
    with progress.showing("Comparing the traces"):
        from numscope import analysis
        from numscope.store.read.store import open_store

        theirs = None if other_store is None else open_store(other_store)
        found = analysis.diff(open_store(store), run, other, other_store=theirs, map=pairs or None)
    if json:
        print_json(found)
    else:
        _print_result(found, modules)
        if modules:
            print_serve(store)
        else:
            words = [word for given in maps or () for word in ("--map", given)]
            words += ["--other-store", other_store] if other_store else []
            words += ["--"] * (run.startswith("-") or other.startswith("-"))
            print_next("See every module", ["diff", "--modules", *words, run, other], store)
    raise typer.Exit(_STATUSES[found.outcome])


def _read_map(given: str) -> dict[str, str]:
    from numscope.config.yaml_file import YamlFile

    if "=" in given and not expanded(given).is_file():
        from numscope.analysis.comparison.sides import parse_map

        return parse_map([given])
    file = YamlFile(given, keep_case=True)
    if not isinstance(pairs := file.values, dict):
        raise InputError(f"{given} must map modules to modules, as in `model.norm: decoder.norm`.")
    for module, partner in pairs.items():
        if not isinstance(partner, str):
            where = file.locate((module,))
            raise InputError(f"Give {module[:200]!r}{where} the name of one module of the other.")
    return pairs


def _print_result(found: "DiffResult", with_modules: bool) -> None:
    _print_wrapped(found.answer, style="bold")
    if found.first:
        print()
        _print_finding(found.first, found.answer)
    if later := found.findings[1:]:
        print()
        _print_wrapped("Later differences, which may follow from the first:")
        rows = [
            (_name(f.module), f.direction, f.cause, _share(f.difference), _share(f.tolerance))
            for f in later[:_LISTED]
        ]
        print_table(["module", "pass", "cause", "difference", "tolerance"], rows)
        if len(later) > _LISTED:
            print_text(f"and {len(later) - _LISTED:,} more; --json has them all")
    if found.first and any(token.difference for token in found.tokens):
        print()
        _print_tokens(found)
    if with_modules and found.modules:
        print()
        _print_modules(found)
    sides = (found.run, found.unmatched), (found.other, found.other_unmatched)
    remarks = [
        f"Unmatched in {run}: {list_some(map(_name, names), _LISTED)}."
        for run, names in sides
        if names
    ]
    remarks += [note for note in found.notes if note not in found.answer]
    if remarks:
        print()
    for remark in remarks:
        _print_wrapped(remark)


def _print_finding(first: "Finding", answer: str) -> None:
    sequences: dict[str, list[int]] = {}
    for sequence, own in itertools.groupby(first.tokens, lambda token: token.sequence):
        sequences.setdefault(_spans(token.position for token in own), []).append(sequence)
    tokens = [
        f"sequence{'s' * bool(own[1:])} {_spans(own)} at {positions}"
        for positions, own in sequences.items()
    ]
    channels = f"{len(first.channels):,} of {first.channel_count:,}: {_spans(first.channels)}"
    lines = {
        "Module": f"{_name(first.module)}, {first.direction}",
        "Other": first.other_module if first.other_module != first.module else "",
        "Tokens": f"{len(first.tokens):,} of {first.token_count:,}: {list_some(tokens, 3, '; ')}"
        * bool(tokens),
        "Channels": channels * bool(first.channels),
        "Hints": " ".join(hint for hint in first.hints if hint not in answer),
    }
    for label, text in lines.items():
        if text:
            _print_wrapped(text, f"{label:<12}")


def _print_modules(found: "DiffResult") -> None:
    rows = [
        (_name(m.module), m.step, m.direction, *map(_share, (m.difference, m.tolerance)), m.status)
        for m in found.modules
    ]
    print_table(["module", "step", "pass", "difference", "tolerance", "status"], rows, keys=3)


def _print_tokens(found: "DiffResult") -> None:
    tokens = sorted(found.tokens, key=lambda token: abs(token.difference), reverse=True)
    print_text(f"Of {len(tokens):,} tokens, the log-probabilities of these differ the most:")
    rows = [
        (t.step, t.sequence, t.position, t.token, t.logprob, t.other_logprob, t.difference)
        for t in tokens[:_LISTED_TOKENS]
    ]
    print_table(["step", "sequence", "position", "token", "logprob", "other's", "difference"], rows)


def _print_wrapped(text: str, label: str = "", style: str = "") -> None:
    print_text(label + visible(text), style, indent=len(label))


def _name(module: str) -> str:
    return module or "(the model itself)"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.3g}%"


def _spans(numbers: Iterable[int]) -> str:
    """Write 0, 1, 2, 7 as 0-2, 7."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    words = (f"{own[0]}-{own[-1]}" if own[1:] else str(own[0]) for own in spans)
    return list_some(words, _LISTED)
