"""The signature that all analyses share, and the fields that all results begin with."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import (
    Annotated,
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    cast,
    overload,
)

from numscope.analysis.engine.filters import Filter, items
from numscope.analysis.engine.scope import Scope, open_tensor_run
from numscope.config.options import Option, RunName, checked
from numscope.display import progress
from numscope.display.results import Displayed
from numscope.errors import InputError
from numscope.schema.naming import describe
from numscope.store.answer_memo import one_answer
from numscope.store.read.store import Store

Options = ParamSpec("Options")
Answer = TypeVar("Answer", covariant=True)
OtherRun = Annotated[str | None, Option("The run to compare with")]


@dataclass(frozen=True, kw_only=True)
class Result(Displayed):
    """What every analysis returns, beside its own fields."""

    run: str
    # The captured steps that are covered.
    steps: tuple[int, ...]
    # What was left out or is approximate, and what to capture to have it.
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Page:
    """What the answer behind a view of the dashboard begins with."""

    run: str
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Answered:
    """The sentences that a view opens with, which answer its question."""

    summary: str
    # `bad` if they tell of trouble, and `unsure` if they may not tell all.
    concern: Literal["bad", "unsure"] | None


def answered(scope: Scope, *sentences: str | None, is_bad: bool = False) -> dict[str, Any]:
    """Make the fields of `Answered`. If part of the run was not seen, a last sentence says so."""
    doubts = scope.completeness.doubts
    return {
        "summary": " ".join(filter(None, [*sentences, *doubts[:1]])),
        "concern": "bad" if is_bad else "unsure" if doubts else None,
    }


def tensor_name(role: str, layer: str, expert: int | None = None) -> str:
    """Name a tensor in a sentence."""
    is_named = expert is None or describe(layer).expert is not None
    return (
        f"the {role} of {'' if is_named else f'expert {expert} in '}{layer or 'the model itself'}"
    )


class PublicAnalysis(Protocol[Options, Answer]):
    @overload
    def __call__(
        self, store: Store, run: str | None = None, *args: Options.args, **kwargs: Options.kwargs
    ) -> Answer: ...

    @overload
    def __call__(
        self,
        store: Store,
        run: str | None = None,
        where: Filter | None = None,
        *args: Options.args,
        **kwargs: Options.kwargs,
    ) -> Answer: ...

    def on(self, scope: Scope, *args: Options.args, **kwargs: Options.kwargs) -> Answer:
        """Run it on a scope, with options that need no parsing."""


def public_analysis(
    function: Callable[Concatenate[Scope, Options], Answer],
) -> PublicAnalysis[Options, Answer]:
    """Turn `function(scope, options)` into `function(store, run=None, options, where=None)`.

    Each argument that is annotated with an `Option` is parsed, and becomes a flag and a parameter
    of the route.
    """

    def call(
        store: Store, run: RunName = None, *args: Any, where: Filter | None = None, **options: Any
    ) -> Answer:
        if not isinstance(store, Store):
            raise InputError(f"Expected what numscope.open gives, not {type(store).__name__}.")
        if not isinstance(where, Filter | None):
            raise InputError(f"where takes an analysis.Filter, not {type(where).__name__}.")
        where = where or Filter()
        with progress.showing("Analysing the run"), one_answer():
            scope = Scope(open_tensor_run(store, run, items(where, "tensor_ids")), where)
            return function(scope, *args, **options)

    own, shared = inspect.signature(function), inspect.signature(call).parameters
    _, *options = own.parameters.values()
    parameters = [shared["store"], shared["run"], *options, shared["where"]]
    wrapper: Any = functools.wraps(function)(call)
    wrapper.__signature__, wrapper.on = own.replace(parameters=parameters), function
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    wrapper.__annotations__["return"] = own.return_annotation
    return cast(PublicAnalysis[Options, Answer], checked(wrapper))
