"""Gives a command the options of an analysis, and runs analyses as the command line should."""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from numscope.analysis.engine.tasks.execution import running
from numscope.analysis.registry import Analysis
from numscope.cli.progress import reporting
from numscope.config.options import Option

# An analysis that is over by then shows no progress.
QUIET_SECONDS = 2


def with_options(command: Callable[..., None], analysis: Analysis) -> Callable[..., None]:
    """They arrive as text in the command's `**options`, for the analysis to check."""
    own = inspect.signature(command).parameters.values()
    parameters = [
        inspect.Parameter(name, kind, default=None, annotation=_annotation(name, *option))
        for name, option in analysis.options.items()
        for kind in [inspect.Parameter.KEYWORD_ONLY]
    ]
    parameters += [p.replace(kind=p.KEYWORD_ONLY) for p in own if p.kind is not p.VAR_KEYWORD]

    def call(**arguments: Any) -> None:
        command(**arguments)

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    call.__doc__ = command.__doc__
    return call


def _annotation(name: str, option: Option, default: Any) -> Any:
    flag = f"--{name.replace('_', '-')}"
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
    about: dict[str, Any] = {"show_default": False}
    about["help"] = option.meaning + (f". Default: {shown}." if shown else ".")
    if option.item is bool:
        flag += f"/--no-{flag[2:]}" if default is None else ""
        return Annotated[bool | None, typer.Option(flag, **about)]
    if option.most:
        return Annotated[list[str] | None, typer.Option(flag, metavar="LIST", **about)]
    return Annotated[str | None, typer.Option(flag, metavar="VALUE", **about)]


@contextlib.contextmanager
def working(scheduler: str | None) -> Iterator[None]:
    started, shown = time.monotonic(), (0, 0)

    def progress(done: int, total: int) -> None:
        nonlocal shown
        if shown != (done, total) and time.monotonic() - started > QUIET_SECONDS:
            shown = done, total
            report("Segments", done, total)

    with reporting() as report, running(scheduler, progress):
        yield
