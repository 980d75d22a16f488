"""The settings of capture: the keywords of `attach`, and the keys of its YAML file."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from numscope.formats import DEFAULT_RECIPES, RECIPES, Scheme, parse_scheme


@dataclass(frozen=True)
class Numbers:
    """Some whole numbers, such as steps: ranges with both ends included."""

    spans: tuple[tuple[int, int | None], ...]

    def __contains__(self, number: int) -> bool:
        return any(low <= number and (high is None or number <= high) for low, high in self.spans)

    def __str__(self) -> str:
        return ", ".join(
            str(low) if low == high else f"{low}-{'' if high is None else high}"
            for low, high in self.spans
        )


def setting(default: Any, meaning: str, **limits: int) -> Any:
    return dataclasses.field(default=default, metadata={"description": meaning, **limits})


@dataclass(frozen=True)
class Section:
    """Overrides for the modules that match one pattern."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    roles: tuple[str, ...] | None = setting(None, "The roles to record")
    recipes: tuple[Any, ...] | None = setting(None, "The recipes to measure")
    raw: bool | None = setting(None, "Whether to keep their values")
    steps: Numbers | None = setting(None, "Record them only on those captured steps that lie here")


@dataclass(frozen=True)
class AlertRules:
    """Zero turns a rule off."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    loss_spike: float = setting(0.2, "The loss is above its recent level by this share of it")
    gradient_blowup: float = setting(5.0, "The gradient norm is so many times its recent level")
    amax_jump: float = setting(
        16.0, "A weight's or an activation's largest magnitude is so many times its recent peak"
    )
    skipped_steps: int = setting(
        10, "A `GradScaler` skips so many steps in a row, after a good one"
    )
    underflow: float = setting(20.0, "A tensor's underflows rise by so many percentage points")
    overflow: float = setting(1.0, "A tensor's overflows rise by so many percentage points")
    recipes: tuple[Any, ...] = setting((), "The recipes that those two look at. Default: none")
    heartbeat: float = setting(120.0, "A rank gives no sign of life for so many seconds")
    stall: float = setting(1800.0, "A live rank runs no forward pass for so many seconds")
    cooldown: int = setting(100, "Steps after an alert in which none of its kind is raised")


@dataclass(frozen=True, repr=False)
class Webhook:
    """Its URL is a secret, so it has no repr."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    url: str
    format: Literal["json", "slack", "feishu"] = "json"
    # For a Feishu bot that checks signatures.
    secret: str | None = None


@dataclass(frozen=True)
class Settings:
    __pydantic_config__: ClassVar = {"extra": "forbid"}

    store: Any = setting(
        None, "A folder or an `s3://` URL. Default: NUMSCOPE_STORE, or numscope-data"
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
    include: tuple[str, ...] | None = setting(None, "Globs on module names. Default: every GEMM")
    exclude: tuple[str, ...] = setting((), "Globs on module names to leave out")
    ranks: Numbers | None = setting(None, "The ranks that record. Default: all")
    roles: tuple[str, ...] | None = setting(None, "The roles to record. Default: all")
    recipes: tuple[Any, ...] = setting(
        tuple(map(parse_scheme, DEFAULT_RECIPES)),
        f"Recipes and presets to measure. Default: {' '.join(DEFAULT_RECIPES)}",
    )
    layers: dict[str, Section] | None = setting(
        None, "For each glob, its own `roles`, `recipes`, `raw` and `steps`. The first match wins"
    )
    raw: bool | tuple[str, ...] = setting(
        False, "Keep tensors' values: true, or globs on module names"
    )
    raw_steps: Numbers | None = setting(None, "Keep them only on these steps")
    raw_micro_batches: Numbers | None = setting(None, "Keep them only for these micro-batches")
    raw_budget: int = setting(
        10**10,
        "Keep no more than this, for each rank: bytes, or such as `500MB`. Default: 10GB",
        ge=0,
    )
    raw_recipe: Any = setting(None, "Round them on the device by this 8- or 4-bit recipe")
    evaluation: bool = setting(False, "Also record evaluation passes, with `training` false")
    skip_padding: bool = setting(
        False, "Leave tokens that `attention_mask` hides out of statistics"
    )
    merge_micro_batches: bool = setting(False, "Store one row for all of a step's micro-batches")
    first_layer: tuple[int, ...] | None = setting(
        None, "The global number of the first layer of each pipeline chunk that counts from 0"
    )
    when_full: Literal["wait", "drop"] = setting(
        "wait", "If the store falls behind: `wait` for it, or `drop` whole steps, with an event"
    )
    strict: bool = setting(False, "Raise failures of capture, instead of logging them")
    sensitivity: bool | Literal["both"] = setting(
        False,
        "Score the recipes in each GEMM with a weight, for `numscope plan`. `both` adds attention",
    )
    watch: bool | tuple[str, ...] = setting(
        False, "Look for the first NaN or inf on every step: true, or globs on module names"
    )
    watch_history: int = setting(
        8, "Earlier steps whose watched figures are stored with an alert. Default: 8", ge=0, le=1000
    )
    trigger_steps: int = setting(
        2, "Steps on which an alert's layers are captured. Default: 2", ge=0
    )
    trigger_budget: int = setting(
        10**9, "Raw bytes that triggers may keep, for each rank. Default: 1GB", ge=0
    )
    optimizer_state: bool = setting(
        False, "On captured steps, also record the optimizer's tensors, as role `param_state`"
    )
    alerts: AlertRules = setting(AlertRules(), "The thresholds of alerts")
    webhooks: tuple[Webhook, ...] = setting(
        (), "URLs that alerts are posted to. Default: NUMSCOPE_WEBHOOKS"
    )
    tensorboard: Any = setting(None, "A folder to write TensorBoard's files to")

    @property
    def schemes(self) -> list[Scheme]:
        """The recipes and presets of the run and of its sections."""
        sections = (self.layers or {}).values()
        return [
            *self.recipes,
            *(scheme for section in sections for scheme in section.recipes or ()),
        ]


def config_of(settings: Settings) -> dict[str, Any]:
    """For the run's `config`: all but paths and secrets, which a store never holds."""

    def plain(value: Any) -> Any:
        if isinstance(value, Scheme):
            return value.name
        if isinstance(value, Settings | Section | AlertRules):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, Numbers) else value

    left_out = ("store", "tensorboard", "webhooks")
    config = {key: value for key, value in plain(settings).items() if key not in left_out}
    # A recipe of the user's own cannot be looked up by name later.
    plain_recipes = (scheme.recipe for scheme in settings.schemes if scheme.recipe)
    own = [recipe for recipe in plain_recipes if recipe.name.split(":")[0] not in RECIPES]
    return config | {"defined_recipes": {recipe.name: dataclasses.asdict(recipe) for recipe in own}}
