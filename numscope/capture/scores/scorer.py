"""Keeps each GEMM's operands until its gradient comes, scores them, and queues the records."""

import functools
import time
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from numscope.capture.output.record_queue import RecordQueue
from numscope.capture.scores.energies import Energies, Weighed, weigh
from numscope.capture.scores.layers import (
    Histories,
    LayerSampler,
    SampledLayer,
    Tangents,
    find_recipes,
)
from numscope.capture.scores.operands import Held, Holder
from numscope.capture.scores.routers import find_ties
from numscope.capture.scores.rows import make_rows
from numscope.capture.scores.sampling import ERROR_SKETCH, sum_lines
from numscope.capture.scores.shrinkage import scale_response
from numscope.capture.scores.stacks import find_room, held_bytes, stack_key, weigh_together
from numscope.formats import Gemm, Recipe
from numscope.kernels.delayed import AmaxHistory, SingleStepHistory, WarmHistory
from numscope.kernels.heads import Pieces
from numscope.kernels.transfer import Transfer, sent_to
from numscope.schema.jobs import Identity
from numscope.schema.records import PROBE_MOVE, Event, Record
from numscope.tracing import torch_private
from numscope.tracing.calls import LayerCall
from numscope.tracing.error_log import log
from numscope.tracing.sharding import find_placement, find_split
from numscope.tracing.tensors import (
    AS_GIVEN,
    OperandView,
    as_gemm_operand,
    as_matrix_operand,
    local,
)

# Attention is scored on a sample of its heads, of about this many probabilities, or on one head.
MAX_HEADS, SAMPLED_PROBABILITIES = 8, 2**22
# If a probe changes a layer's input by more than this share, its pass differs in something else.
MAX_CHANGE = 0.5
_DISTRUSTED = (
    "Some scores are estimates, as the probe's pass differs too much from the real one. The model "
    "may draw from a random generator that none of its modules holds."
)

Operands = dict[str, Tensor]


class Scorer:
    def __init__(self, attention: bool, identity: Identity, queue: RecordQueue) -> None:
        self.attention, self._identity, self._queue = attention, identity, queue
        self._holder, self._has_distrusted = Holder(), False
        # Delayed scaling's history of each operand, and the last step that added to it.
        self._histories: dict[Hashable, tuple[AmaxHistory, int]] = {}
        # The step on which the room for stacks was last found, and what weighs them in that room.
        self._stacking = -1, functools.partial(weigh_together, 0)

    def see(
        self, call: LayerCall, role: str, tensor: Any, view: OperandView, scale: Tensor | None
    ) -> None:
        """Take note of an operand, or score the layer on its gradient. `scale` is the loss's.

        A score that cannot be made is left out, and readers count the layer as unscored.
        """
        assert call.operands is not None
        see = self._see_attention if call.kind == "attention" else self._see_linear
        try:
            see(call, call.operands, role, tensor, view, scale)
        except Exception as error:
            errors, name = self._queue.errors, call.layer.name
            if not (is_out_of_memory(error) or type(error) is LookupError):
                errors.failed(error, name, role, missed=False)
                return
            why = str(error) if type(error) in (MemoryError, LookupError) else ""
            errors.notice(
                "scores_skipped",
                f"{name or 'The model'} is NOT SCORED: {why or 'memory ran out'}. Training goes "
                "on, and verdicts count each such layer as unknown. Try a smaller micro-batch.",
                once=why,
                module=name,
            )

    def _see_linear(
        self,
        call: LayerCall,
        kept: dict[Any, Any],
        role: str,
        tensor: Any,
        view: OperandView,
        scale: Tensor | None,
    ) -> None:
        if role == "input":
            is_expert = call.expert is not None and not view.arrange
            has_dgrad = tensor.requires_grad or call.has_dgrad or is_expert
            # An einsum's node keeps autocast's copy, in an order of its own.
            is_copied = call.frees_input or (view.arrange and view.dtype != tensor.dtype)
            if call.saved_rows is not None:
                tensor = None
            elif torch_private.saved_tensor_hooks() or is_copied or not _is_trained(call):
                tensor = self._holder.hold(tensor)
            kept[call.expert, role] = tensor, view, has_dgrad
        elif role == "weight":
            has_dgrad = (call.expert, "input") in kept and kept[call.expert, "input"][2]
            # A checkpoint means to free a cast or a computed weight too.
            held = None if view.is_saved else tensor
            if held is not None and view.is_dequantized:
                held = self._holder.hold(tensor)
            kept[call.expert, role] = held, view
            if call.batch.probe and _is_trained(call) and call.parameter is not None:
                call.batch.probe.note_weight(call.parameter, _matrix(tensor, view), has_dgrad)
        elif (
            role == "grad_output"
            and {(call.expert, "input"), (call.expert, "weight")} <= kept.keys()
        ):
            x, x_view, has_dgrad = _take(kept, (call.expert, "input"))
            weight, weight_view = _take(kept, (call.expert, "weight"))
            gradient = _matrix(tensor, view)
            if isinstance(x, Held):
                x = x.read(tensor.device)
            elif x is None:
                x = local(torch_private.saved_operand(0))[call.saved_rows]
            if isinstance(weight, Held):
                weight = weight.read(tensor.device)
            elif weight is None:
                weight, weight_view = torch_private.saved_operand(1), OperandView(transposed=True)
            runs = True, has_dgrad, _is_trained(call)
            gemms = [gemm for gemm, own in zip(Gemm, runs, strict=True) if own]
            where = self._weights_shard(call, weight, weight_view)
            matrix = _matrix(weight, weight_view)
            moved = call.batch.probe.take(call) if call.batch.probe else {}
            # Each piece of a convolution's patches is a call of its own, so their scores add up.
            for index, span in enumerate(x_view.spans or [None]):
                rows = slice(span.start, span.stop) if span else slice(None)
                operands = {
                    "input": _matrix(x, x_view, span),
                    "weight": matrix,
                    "grad_output": gradient[rows],
                }
                own = call.replace(number=call.batch.count_call(call.key)) if index else call
                probed = {role: values[rows] for role, values in moved.items()}
                parts = _cut_to_own_tokens(call, operands)
                self._score(
                    own, "linear", [operands], parts, gemms, scale, where, probed, index > 0
                )

    def _see_attention(
        self,
        call: LayerCall,
        kept: dict[Any, Any],
        role: str,
        x: Any,
        view: OperandView,
        scale: Tensor | None,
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

    def _delayed_histories(self, call: LayerCall) -> Histories:
        """Give delayed scaling its history, as far back as every step has been scored."""
        step, layer = call.batch.step, (call.layer.name, call.parameter_name, call.expert)
        advanced: dict[Hashable, AmaxHistory] = {}

        def history(role: str, recipe: Recipe) -> AmaxHistory:
            if (role, recipe) not in advanced:
                kept, last = self._histories.get((layer, role, recipe), (None, step))
                kept = kept if kept and 0 <= step - last <= 1 else WarmHistory()
                self._histories[layer, role, recipe] = kept, step
                advanced[role, recipe] = SingleStepHistory(kept)
            return advanced[role, recipe]

        return history

    def _weights_shard(self, call: LayerCall, weight: Any, view: OperandView) -> int:
        if self._identity.world_size == 1:
            return 0
        transposed, rank = view.transposed, self._identity.rank
        return find_placement(weight, "weight", call.parameter, transposed, rank)[1]

    def _score(
        self,
        call: LayerCall,
        product: str,
        samples: list[Operands],
        factor: float,
        gemms: list[Gemm],
        scale: Tensor | None,
        shard: int,
        moved: Operands | None = None,
        goes_on: bool = False,
    ) -> None:
        """Score a layer, or some of attention's heads, which stand for `factor` times as many.

        `moved` has the operands of the probe's pass. A call `goes_on` with more of the same tokens.
        """
        x, weight, schemes = samples[0]["input"], samples[0]["weight"], call.layer.policy.schemes
        # One call of an autograd.Function may hide several products, which count as missed.
        if not (x.numel() and weight.numel()) or len(x) != len(samples[0]["grad_output"]):
            return
        batch, identity, layer, is_linear = (
            call.batch,
            self._identity,
            call.layer,
            product == "linear",
        )
        recipes, pending = find_recipes(schemes, tuple(gemms), is_linear), []
        with torch.autocast(x.device.type, enabled=False):
            tangents, change = _tangents(call, samples[0], moved) if moved else (None, None)
            # A sample of heads has no history of its own.
            histories = self._delayed_histories(call) if is_linear else lambda *_: WarmHistory()
            is_last = is_linear and _is_last(call, goes_on)
            for operands in samples:
                sampler = LayerSampler(operands, 3 * batch.step, is_last, is_linear, tangents)
                pending.append(self._weigh(sampler.sample(recipes, histories), batch.step))
            found = {
                "labelled": _count_labelled(call, sampler, weight) if is_last else batch.labelled,
                "stiffness": sampler.stiffness() if is_last else None,
                "scale": scale,
                "change": change,
            }
            if tangents:
                found["response"] = scale_response(x, weight, tangents.grad_output)
            if tangents and moved and "chosen" in moved:
                found["ties"] = find_ties(x, weight, tangents.grad_output, moved)
        results = {k: sent_to(v, x.device) for k, v in found.items() if torch.is_tensor(v)}
        transfer = Transfer(x.device)
        shared: dict[str, Any] = {
            "attempt": identity.attempt,
            "step": batch.step,
            "micro_batch": batch.number,
            "rank": identity.rank,
            "module": layer.name,
            "module_type": call.module_type or layer.class_name,
            "name": call.parameter_name,
            "call": call.number,
            "expert": call.any_expert,
            "layer": layer.place.layer,
            "shard": shard,
            "product": product,
            "tokens": round(len(x) * len(samples) * factor),
            "sampled_tokens": sampler.sampled_tokens * len(samples),
            "in_features": weight.shape[1],
            "out_features": weight.shape[0],
        }

        def finish() -> list[Record]:
            values = _fetched(results, transfer)
            for fetch in pending:
                values |= {k: v + values[k] if k in values else v for k, v in fetch().items()}
            probed = "change" in values and bool(values["change"] <= MAX_CHANGE)
            records = make_rows(shared, gemms, [s.name for s in schemes], values, factor, probed)
            if "change" in values and not probed and not self._has_distrusted:
                # This runs on the writer's thread, which may take no more from the queue.
                self._has_distrusted = True
                log.warning("numscope: %s", _DISTRUSTED)
                moment = shared["attempt"], shared["step"], shared["rank"], time.time()
                records.append(Event(*moment, "probe_skipped", _DISTRUSTED))
            return records

        size = 8 * len(samples) * len(gemms) * len(schemes) * (len(Energies._fields) + ERROR_SKETCH)
        self._queue.put_tensor(finish, size, after=self._queue.samples)

    def _weigh(self, layer: SampledLayer, step: int) -> Callable[[], Weighed]:
        """Weigh a layer now, or later in a stack. The writer calls the result to fetch the sums."""
        device, waiting = layer.w_rows.device, self._queue.samples
        if layer.w_rows.is_cpu:
            return functools.partial(_fetched, weigh(layer), Transfer(device))
        if self._stacking[0] != step:
            waiting.max_bytes = find_room(device)
            self._stacking = step, functools.partial(weigh_together, waiting.max_bytes)
        later = waiting.defer(self._stacking[1], stack_key(layer), layer, held_bytes(layer), device)
        return lambda: _fetched(*later.result(0))


def _fetched(results: dict[str, Tensor], transfer: Transfer) -> dict[str, Tensor]:
    return dict(zip(results, transfer.fetch(*results.values()), strict=True)) if results else {}


def is_out_of_memory(error: Exception) -> bool:
    # torch's allocator for the CPU raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
        error
    )


def _is_trained(call: LayerCall) -> bool:
    return getattr(call.parameter, "requires_grad", True)


def _cut_to_own_tokens(call: LayerCall, operands: Operands) -> int:
    """Where only this rank's part of a sequence was seen, let it stand for all the parts."""
    shorter, longer = sorted(("input", "grad_output"), key=lambda role: len(operands[role]))
    if call.piece is None or len(operands[shorter]) == len(operands[longer]):
        return 1
    operands[longer] = operands[longer].chunk(call.piece[1])[call.piece[0]]
    return call.piece[1]


def _tangents(
    call: LayerCall, operands: Operands, moved: Operands
) -> tuple[Tangents | None, Tensor | None]:
    """Find a probed call's tangents, and the most that the probe changed an input from here on."""
    if any(
        role not in moved or moved[role].shape != operands[role].shape for role in Tangents._fields
    ):
        return None, None
    x = operands["input"]
    tangents = Tangents(
        *(
            call.batch.probe.difference(moved[r], operands[r]).div_(PROBE_MOVE)
            for r in Tangents._fields
        )
    )
    moved_by, size = (sum_lines(own, axis=1).energies.sum().sqrt() for own in (tangents.input, x))
    change, probe = (PROBE_MOVE * (moved_by / size)).nan_to_num(0), call.batch.probe
    # What spoils a later layer's input spoils this one's gradient.
    probe.change = change if probe.change is None else change.maximum(probe.change.to(x.device))
    return tangents, probe.change


def _is_last(call: LayerCall, goes_on: bool) -> bool:
    """Return whether backward begins at this layer, of those that are scored."""
    batch, layer = call.batch, call.layer
    # A head may take a micro-batch's tokens in chunks.
    is_chunk = batch.labelled_by is layer and (goes_on or layer.place.component == "head")
    is_chunk = is_chunk and call.number not in batch.later_calls.values()
    return call.any_expert is None and (batch.labelled is None or is_chunk)


def _count_labelled(call: LayerCall, sampler: LayerSampler, weight: Tensor) -> Tensor:
    """In the last layer, a token without a label has no gradient."""
    split = find_split(call.parameter)
    is_cut = split is not None and split.dim == 0
    if hasattr(call.parameter, "device_mesh"):
        whole = call.parameter.shape
        is_cut = len(weight) < whole[0] and weight.shape[1:] == whole[1:]
    batch, own = call.batch, sampler.labelled(is_cut)
    if batch.labelled is not None:
        own = torch.stack([own[0] + batch.labelled[0], own[1].maximum(batch.labelled[1])])
    batch.labelled, batch.labelled_by = own, call.layer
    return own


def _take(kept: dict[Any, Any], key: Any) -> Any:
    """Return an operand, and let go of it unless another backward pass may come."""
    return kept[key] if torch_private.keeps_graph() else kept.pop(key)


def _matrix(tensor: Tensor, view: OperandView, span: range | None = None) -> Tensor:
    x = as_matrix_operand(tensor, view, span)
    # Other devices have no kernels of ours, and may lack float64.
    return x if x.is_cpu or x.is_cuda else x.cpu()


def _heads(x: Tensor | Pieces, view: OperandView, heads: int, chosen: list[int]) -> list[Tensor]:
    """Copy the chosen heads. With grouped queries, several heads share one key."""
    if isinstance(x, Pieces):
        assert x.head
        return [x.head(head) for head in chosen]
    seen = as_gemm_operand(x, view)
    stack = seen.reshape(-1, *seen.shape[-2:])
    return [stack[head * len(stack) // heads].clone() for head in chosen]
