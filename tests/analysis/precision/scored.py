"""GEMMs with scores that are set by hand, in units of the limits, whatever those are."""

import dataclasses
import json

import numpy as np
import torch

import numscope
from numscope.analysis.precision.columns import empty_rows
from numscope.analysis.precision.grading import evidence
from numscope.analysis.precision.scores.effect import LIMIT, Effect
from numscope.analysis.precision.scores.gemms import GEMMS, GemmKey, ScoredGemm, WeightShape
from numscope.analysis.precision.scores.table import GemmRow, ScoreRow, ScoreTable
from numscope.schema.naming import describe
from tests.records import record_of, writer_for

# All the damage that is safe, and some that is unsafe on its own.
ROOM, HARM = LIMIT**2, 12 * LIMIT**2


def gemm(module, damages, kind="fprop", size=1, product="linear", **fields):
    """`damages` is one for e4m3, or one for each recipe. Each is its effect at the most."""
    damages = damages if isinstance(damages, dict) else {"e4m3": damages}
    effects = {r: Effect(damage=d, noise=d / 6, most=d) for r, d in damages.items()}
    return ScoredGemm(
        GemmKey(module, product, kind),
        "Linear",
        describe(module).layer,
        {"weight": WeightShape(1, size, 4, 4)},
        **{"damage": damages, "effects": effects, "exact": True, **fields},
    )


def table_of(gemms):
    modules = list(dict.fromkeys(own.key.module for own in gemms))
    rows, scores = empty_rows(GemmRow, len(gemms)), {}
    for index, own in enumerate(gemms):
        module, product, kind = own.key
        place = modules.index(module), GEMMS.index(kind), product, "Linear", own.layer or 0
        flags = own.exact, own.unknown_loss, False, bool(own.unscored)
        rows[index] = *place, product == "linear", 0, 0, own.flops, *flags, own.unscored
        for recipe, damage in own.damage.items():
            effect = dataclasses.astuple(own.effects.get(recipe, Effect(damage)))
            lost = own.lost.get(recipe, (0, 0.0))[::-1]
            column = scores.setdefault(recipe, empty_rows(ScoreRow, len(gemms)))
            column[index] = True, recipe in own.effects, *effect, 0.0, 0.0, *lost
    return ScoreTable(modules, rows, scores, np.zeros((0, 4)))


def store_with(folder, monkeypatch, gemms, *records):
    """A run whose scores are these GEMMs', with one flawless tensor."""
    recipes = list(dict.fromkeys(name for own in gemms for name in own.damage))
    first = record_of(torch.ones(4, 32), recipes, module=gemms[0].key.module)
    writer_for(folder, config=json.dumps({"recipes": recipes})).write([first, *records])
    monkeypatch.setattr(evidence, "covered_scores", lambda scope: table_of(gemms))
    return numscope.open(folder)
