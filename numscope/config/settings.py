"""The settings of capture: the keywords of `attach`, and the keys of its YAML file."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from numscope.config.documents import Document
from numscope.config.options import record_spec, setting
from numscope.config.recipes import OPTIMIZER, defining_recipes, read_scheme, read_scheme_or_file
from numscope.config.specs import GLOBS, NUMBERS, ListOf, MapOf, as_list, as_words, walk
from numscope.config.values import (
    SWITCHES,
    Numbers,
    parse_number,
    parse_size,
    parse_whole,
    parser_for,
    quoted,
)
from numscope.config.webhooks import Webhook, parse_webhook
from numscope.errors import InputError, did_you_mean
from numscope.formats import DEFAULT_RECIPES, Scheme, parse_scheme
from numscope.formats.definitions import stored_definitions, users_own
from numscope.formats.optimizer import OptimizerPlan
from numscope.formats.roles import ROLES
from numscope.schema.sink import Sink

LOGGERS = ("wandb", "tensorboard", "mlflow")
_LOGGER_CLASSES = {"Run", "SummaryWriter", "WandbLogger", "TensorBoardLogger", "MLFlowLogger"}


def _role(value: Any) -> str:
    role = str(value).strip().lower()
    if role not in ROLES:
        raise InputError(
            f"Unknown role {role[:80]!r}.{did_you_mean(role, ROLES)} The roles: {', '.join(ROLES)}."
        )
    return role


def _distinct(schemes: list[Scheme]) -> tuple[Scheme, ...]:
    users_own(schemes)
    return tuple({scheme.name: scheme for scheme in schemes}.values())


def _threshold(value: Any) -> float:
    text = str(value).strip().lower()
    with contextlib.suppress(InputError):
        if (number := 0.0 if SWITCHES.get(text) is False else parse_number(text)) >= 0:
            return number
    raise InputError(f"Expected a number such as 0.5, or `off`, not {quoted(value)}.")


def _step_count(value: Any) -> int:
    return parse_whole(_threshold(value))


def _switch_or_globs(value: Any) -> bool | tuple[str, ...]:
    word = str(value).lower()
    return SWITCHES[word] if word in SWITCHES else walk(GLOBS, value)


def _switch_or_both(value: Any) -> bool | str:
    if (word := str(value).lower()) not in (*SWITCHES, "both"):
        raise InputError(f"Expected true, false or both, not {quoted(word)}.")
    return SWITCHES.get(word, word)


def _judged_optimizer(value: Any) -> OptimizerPlan | None:
    if isinstance(value, Mapping):
        return walk(OPTIMIZER, value)
    if (word := str(value).lower()) not in SWITCHES:
        raise InputError(f"Expected true, false or keys such as `ranks: 64`, not {quoted(word)}.")
    return OptimizerPlan() if SWITCHES[word] else None


def _folder(value: Any) -> str:
    is_path = isinstance(value, str | os.PathLike) and "://" not in str(value)
    if not is_path or str(value).lower() in ("", *SWITCHES):
        raise InputError(f"Expected a folder on this machine, not {quoted(value)}.")
    return os.fspath(value)


def _logger(value: Any) -> Any:
    if isinstance(value, str) and (name := value.strip().lower()) in LOGGERS:
        return name
    if not isinstance(value, str) and _LOGGER_CLASSES & {k.__name__ for k in type(value).__mro__}:
        return value
    shown = quoted(value) if isinstance(value, str | int | float) else f"a {type(value).__name__}"
    raise InputError(
        f"Expected true, {', '.join(LOGGERS)}, or a run or a writer of theirs, not {shown}."
        + did_you_mean(str(value)[:80], LOGGERS)
    )


def _loggers(value: Any) -> Any:
    if isinstance(value, str | bool) and (word := str(value).strip().lower()) in SWITCHES:
        return LOGGERS * SWITCHES[word]
    # MLflow's runs can be iterated.
    return as_words(value) if isinstance(value, str | list | tuple | set) else [value]


def _store(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike | Sink):
        sink = ", or a sink with `begin`, `write` and `end`" * hasattr(value, "write")
        raise InputError(f"Expected a folder or an s3:// URL{sink}, not {quoted(value)}.")
    return value


_ROLES, _SCHEMES = ListOf(_role, as_words), ListOf(read_scheme_or_file, as_words, _distinct)
_WEBHOOKS = ListOf(parse_webhook, lambda v: v.split() if isinstance(v, str) else as_list(v))
_WhenFull = Literal["wait", "drop"]


@dataclass(frozen=True)
class Section:
    """Overrides for the modules that match one pattern."""

    roles: tuple[str, ...] | None = setting(None, "The roles to record", _ROLES)
    recipes: tuple[Any, ...] | None = setting(None, "The recipes to measure", _SCHEMES)
    raw: bool | None = setting(None, "Whether to keep their values")
    steps: Numbers | None = setting(
        None, "Record them only on those captured steps that lie here", NUMBERS
    )


@dataclass(frozen=True)
class AlertRules:
    """The thresholds of alerts. Zero turns a rule off."""

    loss_spike: float = setting(
        0.2, "The loss is above its recent level by this share of it", _threshold
    )
    gradient_blowup: float = setting(
        5.0, "The gradient norm is so many times its recent level", _threshold
    )
    amax_jump: float = setting(
        16.0,
        "A weight's or an activation's largest magnitude is so many times its recent peak",
        _threshold,
    )
    skipped_steps: int = setting(
        10, "A loss scaler skips so many steps in a row, after a good one", _step_count
    )
    underflow: float = setting(
        20.0, "A tensor's underflows rise by so many percentage points", _threshold
    )
    overflow: float = setting(
        1.0, "A tensor's overflows rise by so many percentage points", _threshold
    )
    recipes: tuple[Any, ...] = setting(
        (), "The recipes that those two look at. Default: none", _SCHEMES
    )
    heartbeat: float = setting(
        120.0, "A rank gives no sign of life for so many seconds", _threshold
    )
    stall: float = setting(
        1800.0, "A live rank runs no forward pass for so many seconds", _threshold
    )
    diagnoses: bool | tuple[str, ...] = setting(
        True, "Raise diagnoses as alerts: true, false, or a list of kinds", _switch_or_globs
    )
    cooldown: int = setting(
        100, "Steps after an alert in which none of its kind is raised", _step_count
    )


_SECTIONS = MapOf(
    dataclasses.replace(record_spec(Section), expand=lambda keys: keys or {}),
    "Expected globs with settings, as in `'*.mlp.*': {raw: true}`.",
)


@dataclass(frozen=True)
class Settings:
    """Keys are checked in this order, so `layers` can name the recipes that `recipes` defines."""

    store: Any = setting(
        None, "A folder or an `s3://` URL. Default: NUMSCOPE_STORE, or numscope-data", _store
    )
    run: str | None = setting(None, "The run's name. Default: generated, the same on every rank")
    every: int | None = setting(
        None,
        "Capture each step that this divides. Default: 0, 1, 2, 4 … 64, then every 100th",
        ge=1,
    )
    stop_after: int | None = setting(
        None, "Stop after so many captured steps; training goes on", ge=1
    )
    start_step: int | None = setting(
        None, "The number of the first step. Default: 0, or on a resume the optimizer's count", ge=0
    )
    include: tuple[str, ...] | None = setting(
        None, "Globs on module names. Default: every GEMM", GLOBS
    )
    exclude: tuple[str, ...] = setting((), "Globs on module names to leave out", GLOBS)
    ranks: Numbers | None = setting(None, "The ranks that record. Default: all", NUMBERS)
    roles: tuple[str, ...] | None = setting(None, "The roles to record. Default: all", _ROLES)
    recipes: tuple[Any, ...] = setting(
        tuple(map(parse_scheme, DEFAULT_RECIPES)),
        f"Recipes, presets and schemes to measure. Default: {' '.join(DEFAULT_RECIPES)}",
        _SCHEMES,
    )
    layers: dict[str, Section] | None = setting(
        None,
        "For each glob, its own `roles`, `recipes`, `raw` and `steps`. The first match wins",
        _SECTIONS,
    )
    raw: bool | tuple[str, ...] = setting(
        False, "Keep tensors' values: true, or globs on module names", _switch_or_globs
    )
    raw_steps: Numbers | None = setting(None, "Keep them only on these steps", NUMBERS)
    raw_micro_batches: Numbers | None = setting(
        None, "Keep them only for these micro-batches", NUMBERS
    )
    raw_budget: int = setting(
        10**10,
        "Keep no more than this, for each rank: bytes, or such as `500MB`. Default: 10GB",
        parse_size,
    )
    raw_recipe: Any = setting(
        None, "Round them on the device by this 8- or 4-bit recipe", read_scheme
    )
    evaluation: bool = setting(False, "Also record evaluation passes, with `training` false")
    skip_padding: bool = setting(
        False, "Leave tokens that `attention_mask` hides out of statistics"
    )
    merge_micro_batches: bool = setting(False, "Store one row for all of a step's micro-batches")
    first_layer: tuple[int, ...] | None = setting(
        None,
        "The global number of the first layer of each pipeline chunk that counts from 0",
        ListOf(parse_whole, as_words),
    )
    when_full: _WhenFull = setting(
        "wait",
        "If the store falls behind: `wait` for it, or `drop` whole steps, with an event",
        lambda value: parser_for(_WhenFull)(str(value).lower()),
    )
    strict: bool = setting(False, "Raise failures of capture, instead of logging them")
    sensitivity: bool | Literal["both"] = setting(
        True,
        "Score the damage in each GEMM with a weight. `both` adds attention. Default: true",
        _switch_or_both,
    )
    probe: bool = setting(
        False, "Run each captured batch once more, slightly perturbed, for closer scores"
    )
    watch: bool | tuple[str, ...] = setting(
        False,
        "Look for the first NaN or inf on every step: true, or globs on module names",
        _switch_or_globs,
    )
    watch_history: int = setting(
        8, "Earlier steps whose watched figures are stored with an alert. Default: 8", ge=0, le=1000
    )
    trigger_steps: int = setting(
        2, "Steps on which an alert's layers are captured. Default: 2", ge=0
    )
    trigger_budget: int = setting(
        10**9, "Raw bytes that triggers may keep, for each rank. Default: 1GB", parse_size
    )
    optimizer_state: bool = setting(
        False, "On captured steps, also record the optimizer's tensors, as role `param_state`"
    )
    judge_optimizer: OptimizerPlan | None = setting(
        None,
        "Measure on every step what [a low-precision optimizer](optimizer.md) would do: true, or "
        "a plan's `optimizer` to judge as well",
        _judged_optimizer,
    )
    alerts: AlertRules = setting(AlertRules(), "The thresholds of alerts", record_spec(AlertRules))
    webhooks: tuple[Webhook, ...] = setting(
        (), "URLs that alerts are posted to. Default: NUMSCOPE_WEBHOOKS", _WEBHOOKS
    )
    tensorboard: Any = setting(None, "A folder to write TensorBoard's files to", _folder)
    log_to: tuple[Any, ...] = setting(
        (),
        "The loop's loggers that get the main figures: true, or `wandb`, `tensorboard`, `mlflow`",
        ListOf(_logger, _loggers),
    )

    @property
    def schemes(self) -> list[Scheme]:
        """The recipes and presets of the run and of its sections."""
        sections = (self.layers or {}).values()
        return [
            *self.recipes,
            *(scheme for section in sections for scheme in section.recipes or ()),
        ]


def load_settings(config: str | os.PathLike[str] | None, arguments: Mapping[str, Any]) -> Settings:
    """Read a file, by default NUMSCOPE_CONFIG, and the arguments. Those that are not None win."""
    config = config or os.environ.get("NUMSCOPE_CONFIG")
    if config and not isinstance(config, str | os.PathLike):
        raise InputError("config is the path of a YAML file. Pass a dict as attach(model, **dict).")
    written = Document.load(config, "`every: 100`", empty={}) if config else Document({})
    defaults = {"webhooks": os.environ.get("NUMSCOPE_WEBHOOKS")}
    with defining_recipes():
        settings: Settings = written.merged(defaults, arguments).read(record_spec(Settings))
    # Figures are stored by name, so a name must mean the same in every section.
    users_own([*settings.schemes, *settings.alerts.recipes])
    return settings


def stored_config(settings: Settings) -> dict[str, Any]:
    """The settings as a run's `config`, without paths and secrets, which a store never holds."""

    def plain(value: Any) -> Any:
        if isinstance(value, Scheme):
            return value.name
        if isinstance(value, OptimizerPlan):
            return str(value) or True
        if isinstance(value, Settings | Section | AlertRules):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, Numbers) else value

    left_out = ("store", "tensorboard", "webhooks", "log_to")
    config = {key: value for key, value in plain(settings).items() if key not in left_out}
    return config | stored_definitions(settings.schemes)
