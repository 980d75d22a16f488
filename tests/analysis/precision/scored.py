"""GEMMs with scores that are set by hand, in units of the limits, whatever those are."""

import json

import torch

import numscope
from numscope.analysis.precision.grading import evidence
from numscope.analysis.precision.scores.effect import LIMIT, Effect
from numscope.analysis.precision.scores.gemms import GemmKey, ScoredGemm, WeightShape
from numscope.schema.naming import describe
from tests.records import record_of, writer_for

# All the damage that is safe, and some that is unsafe on its own.
ROOM, HARM = LIMIT**2, 12 * LIMIT**2


def gemm(module, damages, kind="fprop", size=1, product="linear", **fields):
    """`damages` is one for e4m3, or one for each recipe. Each is its effect at the most."""
    damages = damages if isinstance(damages, dict) else {"e4m3": damages}
    effects = {r: Effect(damage=d, noise=d, least=d / 6, most=d) for r, d in damages.items()}
    return ScoredGemm(
        GemmKey(module, product, kind),
        "Linear",
        describe(module).layer,
        {"weight": WeightShape(1, size, 4, 4)},
        **{"damage": damages, "effects": effects, "exact": True, **fields},
    )


def store_with(folder, monkeypatch, gemms, *records):
    """A run whose scores are these GEMMs', with one flawless tensor."""
    recipes = list(dict.fromkeys(name for own in gemms for name in own.damage))
    first = record_of(torch.ones(4, 32), recipes, module=gemms[0].key.module)
    writer_for(folder, config=json.dumps({"recipes": recipes})).write([first, *records])
    monkeypatch.setattr(evidence, "covered_gemms", lambda scope: gemms)
    return numscope.open(folder)
