"""Gives each matrix and each attention of a model the recipes that a plan has for it."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase

from numscope.analysis.cost.architecture import BF16, Architecture, Block, Matrix, Pairs
from numscope.config.plan import Plan, Product, scheme_on_step
from numscope.errors import InputError, did_you_mean
from numscope.formats import Gemm, Recipe


def planned(model: Architecture, plan: Plan, step: int | None) -> Architecture:
    if step is None and plan.has_step_ranges:
        raise InputError("The plan changes with the step. Say which one to cost, with --step.")
    notes, step = _unmatched(model, plan), step or 0
    if plan.steps and step not in plan.steps:
        return replace(model, notes=(*model.notes, f"The plan does nothing on step {step}."))

    def matrix(given: Matrix) -> Matrix:
        choices = {
            (_pairs(plan, name, Product.LINEAR, step), _stored(plan, name))
            for name in given.modules
        }
        if len(choices) > 1:
            raise InputError(
                f"The plan gives {given.modules[0]} and the experts beside it different recipes, "
                "which is not modelled. Give one layer's experts the same."
            )
        [(pairs, stored)] = choices
        return replace(given, pairs=pairs if given.source else given.pairs, stored=stored)

    def block(given: Block) -> Block:
        if attention := given.attention:
            qk, pv = (_pairs(plan, attention.module, p, step) for p in (Product.QK, Product.PV))
            attention = replace(attention, qk=qk, pv=pv)
        return replace(given, matrices=tuple(map(matrix, given.matrices)), attention=attention)

    first, *layers, last = map(block, model.blocks)
    return replace(model, first=first, layers=tuple(layers), last=last, notes=model.notes + notes)


def held_as(recipe: Recipe | None) -> Recipe:
    """A 16-bit cast is the layer's own dtype, and so makes no copy."""
    return BF16 if not recipe or (recipe.is_layer_dtype and recipe.element.bits == 16) else recipe


def _pairs(plan: Plan, name: str, product: Product, step: int) -> Pairs:
    scheme, has_weight = (
        scheme_on_step(plan.rules_for(name, product), step),
        product is Product.LINEAR,
    )
    pairs = (own.operands(has_weight) if own else (BF16, BF16) for own in map(scheme.get, Gemm))
    return tuple((held_as(left), held_as(right)) for left, right in pairs)


def _stored(plan: Plan, name: str) -> tuple[Recipe, int] | None:
    rule = next((rule for rule in plan.weights if rule.matches(name)), None)
    if rule is None or rule.recipe is None or plan.excludes(name):
        return None
    if rule.dialect != "glob" and re.search(r"\.(experts|gate|c_attn|c_proj|c_fc)$", name):
        raise InputError(
            f"DeepSpeed's weight_quantization skips what is no nn.Linear, as {name} may be. "
            "Say how weights are stored with the plan's own `weights`."
        )
    return held_as(rule.recipe), rule.axis


def _unmatched(model: Architecture, plan: Plan) -> tuple[str, ...]:
    """A plan for another model must not be costed as if it were its default."""
    names = {name for matrix in model.matrices for name in matrix.modules}
    names |= {block.attention.module for block in model.blocks if block.attention}
    patterns = [rule.pattern for rule in plan.layers] + list(plan.exclude)
    patterns += [rule.pattern for rule in plan.weights if rule.dialect == "glob"]
    notes = []
    for pattern in dict.fromkeys(patterns):
        if pattern in names or any(fnmatchcase(name, pattern) for name in names):
            continue
        if not set(pattern) & set("*?["):
            raise InputError(
                f"The plan names {pattern[:200]!r}, which is no matrix or attention of this "
                f"model.{did_you_mean(pattern, sorted(names))} Use the plan with its own model."
            )
        notes.append(f"The plan's pattern {pattern!r} matches nothing in this model.")
    return tuple(notes)
