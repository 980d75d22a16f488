"""The flags that several commands share, and those that are derived from declared options."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup
from typer.main import get_command

from numscope.config.options import Option, options_with_defaults, spell_default

_STORE_HELP = "The store. Default: NUMSCOPE_STORE, or else numscope-data."
StoreOption = Annotated[str | None, typer.Option("--store", metavar="PATH", help=_STORE_HELP)]
RunOption = Annotated[
    str | None, typer.Option("--run", metavar="NAME", help="Default: the latest run.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SchedulerOption = Annotated[
    str | None,
    typer.Option(
        "--scheduler",
        metavar="ADDRESS",
        envvar="NUMSCOPE_SCHEDULER",
        show_envvar=False,
        help="A Dask scheduler, such as tcp://host:8786. Default: NUMSCOPE_SCHEDULER, or else "
        "this machine's cores.",
    ),
]


def add_flags(
    command: Callable[..., None], options: Mapping[str, tuple[Option, Any]], typed: bool = False
) -> Callable[..., None]:
    """Give a command a flag for each option. They arrive unchecked, as text in its `**options`.

    Those that are left out, or given their default, do not arrive. With `typed`, a flag's default
    is its option's, as a user would type it.
    """
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters, defaults = [], {}
    for name, (option, default) in options.items():
        is_text = typed and option.item is not bool and not option.is_repeated
        defaults[name] = (spell_default(default) if is_text else None) or None
        annotation = _flag(name, option, default)
        parameters.append(
            inspect.Parameter(name, kind, default=defaults[name], annotation=annotation)
        )
    own = inspect.signature(command).parameters.values()
    parameters += [p.replace(kind=kind) for p in own if p.kind is not p.VAR_KEYWORD]

    def call(**arguments: Any) -> None:
        command(**{k: v for k, v in arguments.items() if k not in defaults or v != defaults[k]})

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    call.__doc__ = command.__doc__
    return call


def explained(text: str) -> str:
    return text.replace("SQNR", "SQNR (the signal over its rounding error, in dB)", 1)


def _flag(name: str, option: Option, default: Any) -> Any:
    flag = f"--{name.replace('_', '-')}"
    about: dict[str, Any] = {
        "show_default": False,
        "help": explained(f"{option.describe(default)}."),
    }
    if option.item is bool:
        flag += f"/--no-{flag[2:]}" if default is None else ""
        return Annotated[bool | None, typer.Option(flag, **about)]
    if option.is_repeated:
        return Annotated[
            list[str] | None, typer.Option(flag, metavar=option.metavar or "LIST", **about)
        ]
    return Annotated[str | None, typer.Option(flag, metavar=option.metavar or "VALUE", **about)]


def flags_from(*paths: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a `LazyCommand` the options of these functions, each named as `module:function`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def complete() -> Callable[..., None]:
            options = options_with_defaults(map(pkgutil.resolve_name, paths))
            return add_flags(command, options, typed=True)

        stand_in = add_flags(command, {})
        vars(stand_in)["complete"], stand_in.__name__ = complete, command.__name__
        return stand_in

    return decorate


class WholeHelpGroup(TyperGroup):
    """A group whose help gives each command's whole first paragraph, where Typer would cut it."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for command in self.commands.values():
            command.short_help = " ".join((command.help or "").partition("\n\n")[0].split())
        super().format_commands(ctx, formatter)


class LazyCommand(TyperCommand):
    """A command that gets its flags on first use, so that other commands load no analysis."""

    @functools.cached_property
    def _complete(self) -> Any:
        app = typer.Typer(add_completion=False)
        app.command()(vars(self.callback)["complete"]())
        return get_command(app)

    params = property(lambda self: self._complete.params, lambda self, stand_ins: None)

    def invoke(self, context: Any) -> Any:
        return context.invoke(self._complete.callback, **context.params)


def with_files_read(options: dict[str, Any]) -> dict[str, Any]:
    """Let a scheme's file stand among the recipes, as it may for `numscope run`."""
    from numscope.config.recipes import FILE_SUFFIXES, read_scheme_or_file
    from numscope.config.specs import as_list

    if not options.get("recipes"):
        return options
    names = (name.strip() for own in as_list(options["recipes"]) for name in own.split(","))
    recipes = [read_scheme_or_file(n) if n.lower().endswith(FILE_SUFFIXES) else n for n in names]
    return options | {"recipes": recipes}
