"""Scores the tokens that rounding a router's GEMM sends to another expert."""

import torch
from torch import Tensor


def find_ties(x: Tensor, weight: Tensor, tangent: Tensor, moved: dict[str, Tensor]) -> Tensor:
    """Stack each token's margin to the first expert not chosen, and the cost of a switch.

    A logit's gradient is what the loss owes to that expert, times 1 minus its gate. The `tangent`
    thus gives the damage of dropping the expert, and the one that takes its place adds as much.
    """
    logits, chosen = x.float() @ weight.float().mT, moved["chosen"].to(x.device)
    gates = moved["sigmoid"].to(logits) if "sigmoid" in moved else logits.softmax(1)
    best = logits.topk(chosen.shape[1] + 1).values
    weakest = chosen.gather(1, logits.gather(1, chosen).argmin(1, keepdim=True))
    # The limit keeps a saturated gate from raising the tangent's noise without bound.
    owed = tangent.gather(1, weakest) / (1 - gates.gather(1, weakest)).clamp_(min=0.1)
    return torch.stack([best[:, -2] - best[:, -1], 2 * owed[:, 0].square()])


def switch_score(ties: Tensor, logit_error: float) -> float:
    """Return the expected cost, if each logit has an independent error of this mean square."""
    if not logit_error:
        return 0.0
    margins, costs = ties.double()
    return float(costs @ torch.special.ndtr(-margins / (2 * logit_error) ** 0.5))
