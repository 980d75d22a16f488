"""Scores the part of fprop's error that only scales the result, as 4-bit rounding does by 2%.

Errors of that kind are not independent, so a sum of their squares leaves most of their damage out.
"""

import torch
from torch import Tensor

from numscope.capture.scores.energies import Energies
from numscope.capture.scores.sampling import piece_size


def scale_response(x: Tensor, weight: Tensor, tangent: Tensor) -> Tensor:
    """Return Σ XWᵀ ⊙ Ġ. Its terms mostly cancel, so a sample of them would not do."""
    # A tangent may overflow float16.
    weight = weight.to(torch.promote_types(weight.dtype, torch.bfloat16))
    rows = max(1, piece_size(x) // x.shape[1])
    pieces = zip(x.split(rows), tangent.split(rows), strict=True)
    sums = [(moved.to(weight.dtype) @ weight).float().mul_(own).sum() for own, moved in pieces]
    return torch.stack(sums).sum()


def with_shrinkage(sums: Energies, response: float) -> Energies:
    """Add the score of the result's gain. Like a weight's error, it is the same for every token."""
    if not (sums.error and sums.exact):
        return sums
    change = response * (sums.rounded - sums.exact - sums.error) / (2 * sums.exact)
    score = change * change
    return sums._replace(best=sums.best + score, from_weight=sums.from_weight + score)
