"""What `plan` answers, and the sentences and the file that tell it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from numscope.analysis.planning.files import yaml_text
from numscope.analysis.planning.targets import TARGETS
from numscope.analysis.precision.grading.faults import Fault
from numscope.analysis.precision.grading.results import count_text, layer_name
from numscope.analysis.precision.grading.roll_up import idle_text
from numscope.config.recipes import read_scheme
from numscope.display.results import Displayed
from numscope.formats.schemes import NONE
from numscope.schema import json_text


@dataclass(frozen=True)
class GemmChoice:
    module: str
    product: str
    gemm: str
    recipe: str
    flops_share: float
    damage: float
    # Why it is not low.
    reason: str | None


@dataclass(frozen=True)
class Rescue:
    """A GEMM that is low in another recipe than the plain one, because that does less damage."""

    module: str
    product: str
    gemm: str
    recipe: str
    # What differs from the plain recipe, such as `search=4over6 for weight`.
    change: str
    damage: float
    # Its damage in the plain recipe, if that rounds this GEMM.
    plain_damage: float | None
    # Its recipe in the best plan without rescues, if one meets the budget.
    otherwise: str | None


@dataclass(frozen=True)
class CurvePoint:
    """A plan on the curve: the one before it, with these GEMMs changed. The first lists all."""

    cost: float
    damage: float
    changes: tuple[tuple[str, str, str, str], ...]
    loss_gap: float


@dataclass(frozen=True)
class PlanResult(Displayed):
    run: str
    # The plain low recipe: of those with the fewest bits, the one that takes the least work.
    low: str
    low_share: float
    # `high_share`, `bytes` or `seconds`. The last two are modelled.
    cost_unit: str
    budget: float
    cost: float
    damage: float
    predicted_loss_gap: float
    predicted_gradient_error: float
    choices: tuple[GemmChoice, ...]
    curve: tuple[CurvePoint, ...]
    # Layers with a GEMM whose score is missing, on all steps or some. Such GEMMs stay as they are.
    unscored: tuple[str, ...]
    unscored_gemms: int
    # How many of those are of unknown size, and so are in neither `low_share` nor the budget.
    unsized_gemms: int
    # Layers that got no tokens, such as experts that were never chosen. The plan has none of them.
    idle: tuple[str, ...]
    # What a plan file holds. `simulate`, `validate` and `export_plan` take it.
    plan: dict[str, Any]
    # The width in which low GEMMs multiply, and for each recipe which of its GEMMs do.
    low_bits: int
    low_gemms: dict[str, tuple[str, ...]]
    # The rescue that spares the most damage comes first.
    rescues: tuple[Rescue, ...]
    # None if there is no rescue, or if no plan meets the budget without any.
    gradient_error_without_rescues: float | None
    # Only a pin gives a layer a recipe that has a fault in it.
    faults: tuple[Fault, ...]

    def is_low(self, recipe: str | None, gemm: str) -> bool:
        return gemm in self.low_gemms.get(recipe or NONE, ())

    @property
    def low_label(self) -> str:
        return low_label(self.low_gemms, self.low_bits)


def low_label(low_gemms: Collection[str], bits: int) -> str:
    """Name what is low: its one recipe, or else its width."""
    return next(iter(low_gemms)) if len(low_gemms) == 1 else f"{bits} bits"


def headline(planned: PlanResult) -> str:
    share = f"{planned.low_share:.1%} of the FLOPs"
    return f"A plan for run {planned.run}, with {share} in {planned.low_label}."


def rescue_note(planned: PlanResult) -> str | None:
    if not (rescues := planned.rescues):
        return None
    layers = count_text(len({own.module for own in rescues}), "layer")
    names = " or ".join(dict.fromkeys(own.recipe for own in rescues))
    note = f"The plan rescues {count_text(len(rescues), 'GEMM')} in {layers} with {names}."
    if (error := planned.gradient_error_without_rescues) is None:
        return f"{note} With only {planned.low} as the low recipe, no plan would meet the budget."
    high = sum(not planned.is_low(own.otherwise, own.gemm) for own in rescues)
    return (
        f"{note} With only {planned.low} as the low recipe, the same budget would give a gradient "
        f"error of {error:.1%}{f', and keep {high:,} of those GEMMs high' * bool(high)}."
    )


def fault_notes(planned: PlanResult) -> list[str]:
    """Say which layers the plan keeps from a recipe, and warn of pins that overrule that."""
    used, groups = {(own.module, own.recipe) for own in planned.choices}, defaultdict(list)
    for fault in planned.faults:
        groups[(fault.module, fault.recipe) in used, fault.recipe].append(fault)
    notes = []
    for (is_pinned, recipe), faults in groups.items():
        layers = count_text(len(faults), "layer")
        what = f"WARNING: a pin gives {recipe} to" if is_pinned else f"The plan keeps {recipe} from"
        first = f"In {layer_name(faults[0].module)}, {faults[0].reason}."
        notes.append(f"{what} {layers} in which it has a fault. {first}")
    return notes


def unscored_note(planned: PlanResult) -> str | None:
    """Say what the plan could not judge, and what that means for its figures."""
    idle = [idle_text(planned.idle, "so the plan has no recipe for them")] if planned.idle else []
    if not planned.unscored:
        return idle[0] if idle else None
    note = (
        f"{planned.unscored_gemms:,} GEMMs in {len(planned.unscored):,} layers, such as "
        f"{planned.unscored[0]}, have no score on some or all steps, and stay as they are. "
        "Capture missed them, or no gradient reached them."
    )
    if planned.unsized_gemms:
        note += f" The size of {planned.unsized_gemms:,} is unknown, so no figure counts them."
    return " ".join([note, *idle])


def unexportable_note(planned: PlanResult) -> str | None:
    defined = {own["name"]: own for own in planned.plan.get("recipes", ())}
    kinds, lacking = {choice.gemm for choice in planned.choices}, []
    for name in sorted({choice.recipe for choice in planned.choices} - {NONE}):
        scheme = read_scheme(defined.get(name, name))
        if not any(t.can_run(scheme) or t.can_run(scheme, kinds) for t in TARGETS.values()):
            lacking.append(name)
    if not lacking:
        return None
    hint = " In 4 bits, they have te_nvfp4 and its variants." * any(
        "fp4" in name for name in lacking
    )
    return f"No --target has {' or '.join(lacking)}, so this plan can only be simulated.{hint}"


def kept_high(planned: PlanResult) -> list[list[GemmChoice]]:
    """The GEMMs that are not low, the most fragile first. Those of one product and reason group."""
    # The curve lowers the most fragile last.
    turns = {
        change[:3]: turn for turn, point in enumerate(planned.curve) for change in point.changes
    }
    kept = [choice for choice in planned.choices if choice.reason]
    kept.sort(key=lambda choice: -(turns[choice.module, choice.product, choice.gemm] or len(turns)))
    groups: dict[tuple[str | None, ...], list[GemmChoice]] = {}
    for choice in kept:
        key = choice.module, choice.product, choice.recipe, choice.reason
        groups.setdefault(key, []).append(choice)
    return list(groups.values())


def plan_file_text(planned: PlanResult, as_json: bool) -> str:
    if as_json:
        return json_text.dumps(planned.plan, 2)
    notes = filter(None, [rescue_note(planned), *fault_notes(planned), unscored_note(planned)])
    return yaml_text(planned.plan, [headline(planned), *notes])
