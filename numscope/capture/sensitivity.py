"""What each recipe would cost in each GEMM, from its operands and the gradient of its result.

Every score is a sum of (value × gradient)², with the GEMM's error in place of one of the two. So
all are in units of the loss squared, and none changes if a layer is rescaled.
"""

import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from numscope.capture.output.record_queue import RecordQueue
from numscope.formats import Gemm, Recipe, Scaling, Scheme
from numscope.kernels.delayed import AmaxHistory, SingleStepHistory, WarmHistory
from numscope.kernels.gemm import Rounder, emulated_gemm, round_along
from numscope.kernels.heads import Pieces
from numscope.kernels.transfer import Transfer, parked
from numscope.schema.jobs import Identity
from numscope.schema.records import Record, Sensitivity
from numscope.tracing import torch_private
from numscope.tracing.calls import LayerCall
from numscope.tracing.sharding import find_placement
from numscope.tracing.tensors import AS_GIVEN, OperandView, as_gemm_operand, local

# Attention is scored on a sample of its heads, of about this many probabilities, or on one head.
MAX_HEADS, SAMPLED_PROBABILITIES = 8, 2**22


class Scorer:
    def __init__(self, attention: bool, identity: Identity, queue: RecordQueue) -> None:
        self.attention, self._identity, self._queue = attention, identity, queue
        # Delayed scaling's history of each operand, and the last step that added to it.
        self._histories: dict[Hashable, tuple[AmaxHistory, int]] = {}

    def see(
        self, call: LayerCall, role: str, tensor: Any, view: OperandView, scale: Tensor | None
    ) -> None:
        """Keep an operand in its call until the gradient comes, then score it. `scale` is the
        loss's.
        """
        kept = call.operands
        assert kept is not None
        if call.kind == "attention":
            self._see_attention(call, kept, role, tensor, view, scale)
        elif role in ("input", "weight"):
            wants_gradient = tensor.requires_grad or call.expert is not None
            if role == "input" and torch_private.saved_tensors_are_hooked():
                # A checkpoint means to free it.
                tensor = parked(local(tensor).detach())
            kept[call.expert, role] = tensor, view, wants_gradient
        elif role == "grad_output" and (call.expert, "input") in kept:
            x, x_view, has_dgrad = _take(kept, (call.expert, "input"))
            weight, weight_view, _ = _take(kept, (call.expert, "weight"))
            has_wgrad = getattr(call.parameter, "requires_grad", True)
            gemms = [g for g, runs in zip(Gemm, (True, has_dgrad, has_wgrad), strict=True) if runs]
            gradient = _matrix(tensor, view)
            x = _matrix(x.to(gradient.device, non_blocking=True), x_view)
            operands = {"input": x, "weight": _matrix(weight, weight_view), "grad_output": gradient}
            where = self._weights_shard(call, weight, weight_view)
            self._score(call, "linear", [operands], 1, gemms, scale, where)

    def _see_attention(
        self,
        call: LayerCall,
        kept: dict[Any, Any],
        role: str,
        x: Any,
        view: OperandView,
        scale: Any,
    ) -> None:
        if role in ("query", "key", "value"):
            kept[role] = as_gemm_operand(x, view)
        if role == "probs":
            heads, size = torch.Size(x.shape[:-2]).numel(), x.shape[-2] * x.shape[-1]
            count = max(1, min(heads, MAX_HEADS, SAMPLED_PROBABILITIES // max(1, size)))
            # The offset walks through a sequence's heads, whatever their number.
            kept["heads"] = (
                heads,
                [(i * heads // count + i % -(-heads // count)) % heads for i in range(count)],
            )
            kept[role] = _heads(x, view, *kept["heads"])
        if "heads" in kept:
            for name in kept.keys() & {"query", "key", "value"}:
                if isinstance(kept[name], Tensor):
                    kept[name] = _heads(kept[name], AS_GIVEN, *kept["heads"])
        names = {"grad_scores": ("qk", "query", "key"), "grad_output": ("pv", "probs", "value")}
        if role in names and "heads" in kept and names[role][1] in kept:
            product, (heads, chosen) = names[role][0], kept["heads"]
            left, right = (_take(kept, name) for name in names[role][1:])
            stacks = zip(left, right, _heads(x, view, heads, chosen), strict=True)
            samples = [
                {"input": a, "weight": b if product == "qk" else b.T, "grad_output": gradient}
                for a, b, gradient in stacks
            ]
            self._score(call, product, samples, heads / len(chosen), list(Gemm), scale, 0)

    def _rounder(self, call: LayerCall) -> Rounder:
        """Round with delayed scaling's history, as far back as every step has been scored."""
        step, layer = call.batch.step, (call.layer.name, call.parameter_name, call.expert)

        @functools.cache
        def history(role: str, recipe: Recipe) -> AmaxHistory:
            kept, last = self._histories.get((layer, role, recipe), (None, step))
            kept = kept if kept and 0 <= step - last <= 1 else WarmHistory()
            self._histories[layer, role, recipe] = kept, step
            return SingleStepHistory(kept)

        return lambda x, role, recipe, dim: round_along(
            x, recipe, dim, history(role, recipe) if recipe.scaling is Scaling.DELAYED else None
        )

    def _weights_shard(self, call: LayerCall, weight: Any, view: OperandView) -> int:
        if self._identity.world_size == 1:
            return 0
        transposed, rank = view.transposed, self._identity.rank
        return find_placement(weight, "weight", call.parameter, transposed, rank)[1]

    def _score(
        self,
        call: LayerCall,
        product: str,
        samples: list[dict[str, Tensor]],
        factor: float,
        gemms: list[Gemm],
        scale: Tensor | None,
        shard: int,
    ) -> None:
        x, weight, schemes = samples[0]["input"], samples[0]["weight"], call.layer.policy.schemes
        if not (x.numel() and weight.numel() and schemes):
            return
        # A sample of heads has no history of its own.
        rounder = self._rounder(call) if product == "linear" else None
        with torch.autocast(x.device.type, enabled=False):
            by_sample = [
                torch.stack([torch.stack([*_sums(own, gemm, schemes, rounder)]) for gemm in gemms])
                for own in samples
            ]
        sums = functools.reduce(torch.add, by_sample)
        batch, is_expert = call.batch, call.any_expert is not None
        # A head may take a micro-batch's tokens in chunks.
        is_chunk = batch.labelled_by is call.layer and call.layer.place.component == "head"
        is_chunk = is_chunk and call.number not in batch.later_calls.values()
        if (batch.labelled is None or is_chunk) and product == "linear" and not is_expert:
            # Backward begins at the last layer, where a token without a label has no gradient.
            rows = samples[0]["grad_output"].ne(0).any(1).sum()
            batch.labelled = rows if batch.labelled is None else batch.labelled + rows
            batch.labelled_by = call.layer
        labelled = x.new_zeros(()) if batch.labelled is None else batch.labelled.to(x.device)
        extras = [] if scale is None else [scale.to(x.device, non_blocking=True)]
        identity, layer, transfer = self._identity, call.layer, Transfer(x.device)
        shared: dict[str, Any] = {
            "attempt": identity.attempt,
            "step": call.batch.step,
            "micro_batch": call.batch.number,
            "rank": identity.rank,
            "module": layer.name,
            "module_type": type(layer.module).__name__.removeprefix("FSDP"),
            "name": call.parameter_name,
            "call": call.number,
            "expert": call.any_expert,
            "layer": layer.place.layer,
            "shard": shard,
            "product": product,
            "tokens": round(len(x) * len(samples) * factor),
            "in_features": weight.shape[1],
            "out_features": weight.shape[0],
        }

        def finish() -> list[Record]:
            found, count, *scales = transfer.fetch(sums, labelled, *extras)
            found = found * factor / (scales[0].item() ** 2 if scales else 1)
            return [
                Sensitivity(
                    **shared,
                    labelled_tokens=int(count) or None,
                    gemm=gemm.value,
                    recipe=scheme.name,
                    score=error[0],
                    signal=signal[0],
                    error_ratio=error[1] / signal[1] if signal[1] else 0.0,
                )
                for gemm, (signal, *errors) in zip(gemms, found.tolist(), strict=True)
                for scheme, error in zip(schemes, errors, strict=True)
            ]

        self._queue.put_tensor(finish, sums.nbytes)


def _take(kept: dict[Any, Any], key: Any) -> Any:
    """Return an operand, and let go of it unless another backward pass may come."""
    return kept[key] if torch_private.keeps_graph() else kept.pop(key)


def _sums(
    operands: dict[str, Tensor], gemm: Gemm, schemes: tuple[Scheme, ...], rounder: Rounder | None
) -> Iterator[Tensor]:
    """Yield the weighted and the plain sum of squares: of the GEMM's result, then of each error."""
    left, right = (operands[role] for role in gemm.operands)
    if gemm is Gemm.FPROP:
        weights = operands["grad_output"].float()
    else:
        # A row's size stands for how far training can move it. Single values would not: a zero
        # has a gradient like any other.
        values = operands["input" if gemm is Gemm.DGRAD else "weight"]
        weights = values.float().square().mean(1, keepdim=True).sqrt()

    def sums(result: Tensor) -> Tensor:
        rows = [torch.linalg.vector_norm(term, dim=1) for term in (result * weights, result)]
        return torch.stack(rows).double().square().sum(1)

    exact = emulated_gemm(gemm, left.float(), right.float(), None)
    yield sums(exact)
    for scheme in schemes:
        yield sums(
            emulated_gemm(gemm, left, right, scheme.of(gemm).operands(), rounder).sub_(exact)
        )


def _matrix(tensor: Tensor, view: OperandView) -> Tensor:
    x = as_gemm_operand(tensor, view)
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _heads(x: Tensor | Pieces, view: OperandView, heads: int, chosen: list[int]) -> list[Tensor]:
    """Copy the chosen heads. With grouped queries, several heads share one key."""
    if isinstance(x, Pieces):
        assert x.head
        return [x.head(head) for head in chosen]
    seen = as_gemm_operand(x, view)
    stack = seen.reshape(-1, *seen.shape[-2:])
    return [stack[head * len(stack) // heads].clone() for head in chosen]
