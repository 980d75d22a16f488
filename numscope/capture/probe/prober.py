"""Notes each captured forward pass, and probes it when the script calls `backward`."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from numscope.capture.probe import libraries, loss
from numscope.capture.probe.rerun import ProbedPass, Rerun
from numscope.capture.probe.state import CannotProbeError, Snapshot
from numscope.capture.schedule import Schedule
from numscope.capture.scores.scorer import is_out_of_memory
from numscope.kernels.transfer import parked
from numscope.schema.records import PROBE_MOVE
from numscope.tracing import torch_private
from numscope.tracing.autograd import Edge
from numscope.tracing.calls import MicroBatch
from numscope.tracing.clock import StepListener
from numscope.tracing.error_log import ErrorLog
from numscope.tracing.layers import Layer, Layers
from numscope.tracing.parameters import has_gradient_buffer
from numscope.tracing.runtime import SharedPatch
from numscope.tracing.stack import Frame, ModuleListener, ModuleStack
from numscope.tracing.te.notes import is_quantized
from numscope.tracing.te.weights import runs_te_gemms, split_names
from numscope.tracing.tensors import dense_values, is_wrapper
from numscope.tracing.trainers.backward import before_backward

_COMPILED = "the model is compiled. Probe a few steps without torch.compile"


class Prober(ModuleListener, StepListener):
    def __init__(self, stack: ModuleStack, schedule: Schedule, errors: ErrorLog) -> None:
        self._stack, self._schedule, self._errors = stack, schedule, errors
        # The pass that is about to enter the model; those that wait for their backward pass.
        self._admitted: MicroBatch | None = None
        self._pending: dict[MicroBatch, ProbedPass] = {}
        self._entered = WeakSet[MicroBatch]()

    def pass_began(self, layer: Layer, arguments: Sequence[Any]) -> None:
        self._admitted, batch = None, self._stack.thread.batch
        if not (self._schedule.wants_passes() and batch and batch.training):
            return
        # Lightning's modules call their network, and then perhaps a loss or a metric.
        known = self._stack.layers.by_module
        if not any(known[id(x)].has_matrix for x in layer.module.modules() if id(x) in known):
            return
        with self._giving_up():
            is_second = batch in self._entered
            self._entered.add(batch)
            _check_model(self._stack)
            if is_second:
                self._forget(batch)
                raise CannotProbeError(
                    "the model's parts are called one by one from outside it. Attach a module "
                    "whose forward pass does it all"
                )
            self._admitted = batch

    def module_entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        batch, self._admitted = self._admitted, None
        if batch is not None:
            with self._giving_up(), torch_private.Isolated():
                batch.probe = ProbedPass(Snapshot(frame.layer.module, args, kwargs), frame.since)
                frame.at_exit.append(functools.partial(self._note_output, batch))
        if frame.layer.adapter and (batch := self._stack.thread.batch) and batch.probe:
            batch.probe.te_recipe = batch.probe.te_recipe or libraries.active_recipe()

    def step_finished(self) -> None:
        self.close()

    def close(self) -> None:
        """Say why a pass was not probed, if nothing has said so yet, and forget the step."""
        batches = self._stack.clock.step.batches.values()
        # No module's hook shows the start of a pass that begins in a compiled graph.
        unseen = (b for b in batches if b not in self._entered or b is self._admitted)
        if any(batch.labelled is not None for batch in unseen):
            self._say(_COMPILED)
        if any(batch.backward_ran for batch in self._pending):
            self._say("the gradients do not come from a call of `backward` on a loss")
        for batch in list(self._pending):
            self._forget(batch)

    def before_backward(self, roots: Any, gradients: Any) -> None:
        losses = list(roots) if isinstance(roots, list | tuple) else [roots]
        with self._giving_up(), contextlib.ExitStack() as forget:
            starts = [(x.grad_fn, x.output_nr) for x in losses if getattr(x, "grad_fn", None)]
            owners = {edge: batch for batch, own in self._pending.items() for edge in own.outputs}
            behind = list(loss.walk(starts, until=owners))
            used = {edge: self._pending[owners[edge]] for edge in behind if edge in owners}
            batches = dict.fromkeys(owners[edge] for edge in used)
            for batch in batches:
                forget.callback(self._forget, batch)
            if used:
                _check_loss(losses, gradients, behind, used)
                self._probe(losses, used)
            for batch in batches:
                batch.probe = self._pending[batch]

    def _note_output(self, batch: MicroBatch, output: Any) -> None:
        # Scores get the pass back only once its probe has succeeded.
        probed, batch.probe = batch.probe, None
        probed.nodes = range(probed.nodes.start, torch_private.next_sequence_number())
        with self._giving_up():
            for index, x in enumerate(loss.output_tensors(output)):
                if x.grad_fn:
                    with torch_private.Isolated():
                        values = x.clone() if x.is_cpu else parked(x)
                    probed.outputs.setdefault((x.grad_fn, x.output_nr), (index, values))
            if not self._pending:
                _BACKWARD.join(self)
            self._pending[batch] = probed

    def _forget(self, batch: MicroBatch) -> None:
        if probed := self._pending.pop(batch, None):
            probed.release()
            if not self._pending:
                _BACKWARD.leave(self)

    def _probe(self, losses: list[Tensor], used: dict[Edge, ProbedPass]) -> None:
        passes = list(dict.fromkeys(used.values()))
        if recipe := next((probed.te_recipe for probed in passes if probed.te_recipe), None):
            twins = [probed.snapshot.twin() for probed in passes]
            for probed in passes:
                probed.te_recipe = recipe
            self._run_again(losses, used, move=0)
            for probed, twin in zip(passes, twins, strict=True):
                probed.snapshot, probed.unmoved, probed.moved = twin, probed.moved, {}
        self._run_again(losses, used, move=PROBE_MOVE)

    def _run_again(self, losses: list[Tensor], used: dict[Edge, ProbedPass], move: float) -> None:
        layers, step = self._stack.layers, self._stack.clock.step.number
        passes, real = list(dict.fromkeys(used.values())), list(layers.chunks[0].parameters())
        first_node, rerun = torch_private.next_sequence_number(), Rerun(layers, step)
        parameters = _moved_parameters(layers, passes, step, move)
        with contextlib.ExitStack() as undo:
            undo.enter_context(libraries.without_quantization(passes[0].te_recipe))
            undo.enter_context(torch.enable_grad())
            # A compiled function would compile again for the copies, and capture would replay it.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(rerun.following())
            outputs = {}
            for probed in passes:
                undo.enter_context(probed.snapshot.installed(parameters))
                outputs[probed] = loss.output_tensors(rerun.forward(probed))
            moved = [outputs[probed][probed.outputs[edge][0]] for edge, probed in used.items()]
            del outputs
            own = [*parameters.values(), *(x for p in passes for x in p.snapshot.leaves())]
            _check_apart(moved, first_node, set(map(id, own)))
            moves = [
                x.detach().float() - probed.outputs[edge][1].to(x.device, non_blocking=True)
                for x, (edge, probed) in zip(moved, used.items(), strict=True)
            ]
            gradients = loss.moved_gradients(losses, list(used), moves)
            del moves
            undo.enter_context(_frozen(real))
            torch.autograd.backward(moved, gradients)

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except CannotProbeError as error:
            self._say(str(error))
        except Exception as error:
            if is_out_of_memory(error):
                self._say("memory ran out. It takes a second copy of the weights and activations")
            elif self._errors.must_raise(error):
                raise
            else:
                self._say(f"it failed with {type(error).__name__}: {str(error)[:300].rstrip('.')}")

    def _say(self, why: str) -> None:
        message = f"The probe is SKIPPED, and scores are estimates, because {why}."
        self._errors.notice("probe_skipped", message, once=why[:60])


def _check_model(stack: ModuleStack) -> None:
    """Refuse a model whose second pass would talk to other ranks, or change state of its own."""
    layers = stack.layers
    if len(layers.chunks) > 1:
        raise CannotProbeError("the model is a pipeline")
    if any(root.holds_compiled for root in layers.roots):
        raise CannotProbeError(_COMPILED)
    if any(other.layers.by_module.keys() & layers.by_module for other in ModuleStack.replacing):
        raise CannotProbeError("the model is simulated")
    for layer in layers:
        if obstacle := libraries.find_obstacle(layer.module):
            raise CannotProbeError(obstacle)
        if layer.hides_product and not runs_te_gemms(layer):
            raise CannotProbeError(f"{layer.name} runs its library's kernels, which keep state")
    for p in layers.chunks[0].parameters():
        is_sharded = torch_private.is_flattened(p) or hasattr(p, "ds_tensor")
        if is_sharded or (is_wrapper(p) and not is_quantized(p)) or hasattr(p, "__fsdp_param__"):
            raise CannotProbeError(
                "the model's weights are sharded or wrapped. Probe a few steps with plain weights, "
                "on one device or under DDP"
            )


def _check_loss(
    losses: list[Tensor], gradients: Any, behind: list[Edge], used: dict[Edge, ProbedPass]
) -> None:
    given = [gradients] if isinstance(gradients, Tensor) else gradients or ()
    if any(x.numel() != 1 for x in losses) or any(x is not None for x in given):
        raise CannotProbeError("`backward` is given gradients from elsewhere, as in a pipeline")
    spans = [probed.nodes for probed in dict.fromkeys(used.values())]
    inner = [edge for edge in behind if edge not in used]
    is_inside = any(torch_private.sequence_number(n) in span for n, _ in inner for span in spans)
    for node, _ in () if is_inside else inner:
        loss.check_repeatable(node)
    if not is_inside and len(used) > 1:
        starts: Any = [e for node, _ in used for e in node.next_functions if e[0] is not None]
        is_inside = any(edge in used for edge in loss.walk(starts))
    if is_inside:
        raise CannotProbeError(
            "the loss reads values from the middle of the model. Attach a module that returns the "
            "whole loss"
        )


def _check_apart(outputs: list[Tensor], first_node: int, own: set[int]) -> None:
    """Refuse a pass whose gradients would reach any tensor of the script's."""
    for node, _ in loss.walk([(x.grad_fn, x.output_nr) for x in outputs if x.grad_fn]):
        leaf = getattr(node, "variable", None)
        if torch_private.sequence_number(node) < first_node or not (
            leaf is None or id(leaf) in own
        ):
            raise CannotProbeError("the model uses a trained tensor that none of its modules holds")


def _moved_parameters(
    layers: Layers, passes: list[ProbedPass], step: int, move: float
) -> dict[int, nn.Parameter]:
    """Copy the parameters, and move each trained matrix by random signs times its rows' RMS.

    The signs are the same on every rank and micro-batch of a step, so that their tangents add up.
    """
    [model] = layers.chunks
    # TransformerEngine takes a GEMM's experts, or the parts of its weight, as one.
    together = {
        id(p): list(layer.parameters.values())
        for layer in layers
        if split_names(layer) or getattr(layer.adapter, "grouped", False)
        for p in layer.parameters.values()
    }
    holders = collections.Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    copies = {}
    for index, parameter in enumerate(model.parameters()):
        with torch_private.Isolated():
            values, needs_gradient = dense_values(parameter), parameter.requires_grad
        keys = list(map(id, together.get(id(parameter), [parameter])))
        uses = [p.weights[key] for p in passes for key in keys if key in p.weights]
        if uses and parameter.dim() > 1:
            generator = torch.Generator(values.device).manual_seed(1_000_003 * step + index)
            axis = uses[0][0]
            size = values.float().square().mean(axis, keepdim=True).sqrt_().mul_(move)
            bits = torch.empty_like(values, dtype=torch.int8).random_(2, generator=generator)
            values = torch.addcmul(values - size, bits, 2 * size).to(values.dtype)
            # Leaving wgrad out saves a third of the pass.
            needs_gradient = holders[id(parameter)] > 1 or not all(use[1] for use in uses)
        else:
            values = values.clone()
        own = copies[id(parameter)] = nn.Parameter(values, needs_gradient)
        if needs_gradient and has_gradient_buffer(parameter):
            # A fused wgrad adds to it.
            vars(own)["main_grad"] = torch.zeros_like(values)
    return copies


@contextlib.contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Keep gradients from the real parameters, which a reentrant checkpoint could hide."""
    trained = [p for p in parameters if p.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


def _tell_probers(roots: Any, gradients: Any) -> None:
    for prober in _BACKWARD.members if ModuleStack.only is None else ():
        prober.before_backward(roots, gradients)


_BACKWARD = SharedPatch[Prober](lambda: before_backward(_tell_probers))
