"""Runs a Dynamo graph op by op under the taps, without touching the model or the RNG."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from numscope.capture.compiled.hidden import (
    hook_replayed_function,
    is_hidden_product,
    tap_replayed_product,
)
from numscope.capture.passes import CapturedPasses
from numscope.tracing import torch_private
from numscope.tracing.layers import Layer
from numscope.tracing.stack import Frame, Identify

# Ops whose effects reach outside the graph, by a word in their names.
_OBSTACLES = {
    "c10d": "has collectives",
    "register_hook": "registers hooks on tensors",
    "trace_wrapped": "registers hooks on tensors",
    "autograd.grad": "runs a backward pass",
    "accumulate_grad": "runs a backward pass",
}


def find_obstacle(module: fx.GraphModule) -> str | None:
    for inner in module.modules():
        for node in inner.graph.nodes if isinstance(inner, fx.GraphModule) else ():
            parts = (getattr(node.target, key, node.target) for key in ("__module__", "__name__"))
            name = ".".join(map(str, parts))
            for word, obstacle in _OBSTACLES.items():
                if node.op.startswith("call") and word in name:
                    return obstacle
    return None


class GraphReplay:
    """Make it before the real call, so that it has the inputs and the RNG as that found them."""

    def __init__(
        self,
        passes: CapturedPasses,
        module: fx.GraphModule,
        graph: fx.Graph,
        args: Sequence[Any],
        frame: Frame | None,
    ) -> None:
        self._passes, self._module, self._graph = passes, module, graph
        self._caller = frame.layer if frame else None
        tensors = [argument for argument in args if isinstance(argument, torch.Tensor)]
        self._gpus = sorted({tensor.get_device() for tensor in tensors if tensor.is_cuda})
        self._rng = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
        kind = "cuda" if self._gpus else "cpu"
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._autocast = kind, dtype, enabled, False
        placeholders = graph.find_nodes(op="placeholder")
        # Copies of all that the graph may change. Batch norm changes its buffers without saying so.
        self._shared = [
            isinstance(argument, nn.Parameter) and not _is_changed(node)
            for node, argument in zip(placeholders, args, strict=True)
        ]
        self._originals = [a if isinstance(a, nn.Parameter) else None for a in args]
        self._trainable = [getattr(argument, "requires_grad", False) for argument in args]
        with torch_private.Isolated():
            self._args = [
                argument.clone() if isinstance(argument, torch.Tensor) and not shared else argument
                for argument, shared in zip(args, self._shared, strict=True)
            ]

    def forward(self, identify: Identify) -> None:
        with self._surroundings(), torch.no_grad():
            self._run(identify, with_gradients=False)

    def backward(
        self, identify: Identify, gradients: Mapping[int, torch.Tensor], totals: bool
    ) -> None:
        """Run the graph with gradients. With `totals`, each holds the other outputs' share too."""
        with self._surroundings(), torch.enable_grad():
            outputs = self._run(identify, with_gradients=True)
            pairs = [(outputs[i], g) for i, g in gradients.items() if outputs[i].requires_grad]
        for output, gradient in pairs if totals else ():
            output.register_hook(lambda _, total=gradient: total)
        if pairs:
            with self._surroundings(), torch.autocast(self._autocast[0], enabled=False):
                torch.autograd.backward(*zip(*pairs, strict=True))

    @contextlib.contextmanager
    def _surroundings(self) -> Iterator[None]:
        thread = self._passes.stack.thread
        frame = thread.frame
        with (
            torch_private.without_dispatch_modes(),
            torch.random.fork_rng(self._gpus),
            torch.autocast(*self._autocast),
            # An enclosing checkpoint counts the tensors that are saved, and must not see these.
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        ):
            torch.set_rng_state(self._rng[0])
            for gpu, state in zip(self._gpus, self._rng[1], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            try:
                yield
            finally:
                thread.frame = frame

    def _run(self, identify: Identify, with_gradients: bool) -> Sequence[Any]:
        inputs, originals = [], dict[int, torch.Tensor]()
        for argument, shared, original, trainable in zip(
            self._args, self._shared, self._originals, self._trainable, strict=True
        ):
            if isinstance(argument, torch.Tensor):
                argument = argument.detach().requires_grad_(trainable and with_gradients)
                if argument.requires_grad:
                    argument.register_post_accumulate_grad_hook(_drop_gradient)
                argument = argument if shared else argument.clone()
                if original is not None:
                    originals[id(argument)] = original
            inputs.append(argument)
        scopes = GraphScopes(self._passes, identify, originals, self._caller)
        pushed = self._passes.stack.push_mode()
        try:
            return _Interpreter(self._module, self._graph, scopes).run(*inputs)
        finally:
            if pushed:
                self._passes.stack.remove_mode()


def _drop_gradient(leaf: torch.Tensor) -> None:
    leaf.grad = None


def _is_changed(placeholder: fx.Node) -> bool:
    traced = placeholder.meta.get("example_value")
    return traced is None or torch_private.tensor_version(traced) > 0


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, graph: fx.Graph, scopes: "GraphScopes") -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback, self._scopes = False, scopes

    def run(self, *args: Any, **options: Any) -> Any:
        self._scopes.learn(self.graph, args)
        return super().run(*args, enable_io_processing=False)

    def run_node(self, n: fx.Node) -> Any:
        if n.op.startswith("call"):
            self._scopes.enter(n)
        passes, since = self._scopes.passes, torch_private.next_sequence_number()
        thread, frame = passes.stack.thread, passes.stack.thread.frame
        if frame is None:
            return super().run_node(n)
        if is_hidden := is_hidden_product(n, frame):
            # What it multiplies inside is rounded already.
            thread.frame = None
        result = super().run_node(n)
        if is_hidden:
            thread.frame, args = frame, self.fetch_args_kwargs_from_env(n)[0]
            tap_replayed_product(passes.recorder, frame, n, args, result, since)
        elif frame.unhooked:
            hook_replayed_function(frame, self.fetch_args_kwargs_from_env(n)[0], result, since)
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if getattr(target, "__name__", "") != "tag_activation_checkpoint":
            return super().call_function(target, args, kwargs)
        body, *inputs = args
        return _Interpreter(body, body.graph, self._scopes).run(*inputs)


def _module_stack(node: fx.Node) -> list[tuple[str, Any]]:
    """Return the paths of the modules around a traced op, with their classes, outermost first."""
    return list(node.meta.get("nn_module_stack", {}).values())


def _depth(layer: Layer) -> int:
    return _depth(layer.parent) + 1 if layer.parent else 0


class GraphScopes:
    """Tells which layer each op of a graph belongs to, as module hooks do in eager code.

    One graph may serve many blocks, so layers are found by the weights that it is given.
    """

    def __init__(
        self,
        passes: CapturedPasses,
        identify: Identify,
        originals: dict[int, torch.Tensor],
        caller: Layer | None,
    ) -> None:
        self._thread, self._layers = passes.stack.thread, passes.stack.layers
        self._identify, self._originals, self._caller = identify, originals, caller
        self.passes, self._uses = passes, passes.recorder.uses
        self._outermost: Layer | None = None
        self._by_path: dict[str, Layer] = {}
        self._thread.frame = None

    def learn(self, graph: fx.Graph, args: Sequence[Any]) -> None:
        for placeholder, argument in zip(graph.find_nodes(op="placeholder"), args, strict=True):
            original = self._originals.get(id(argument))
            owners = [] if original is None else [o for o, _ in self._layers.owners(original)]
            for user in placeholder.users if owners else ():
                self._align(_module_stack(user), owners)

    def _align(self, stack: list[tuple[str, Any]], owners: list[Layer]) -> None:
        def fits(layer: Layer, kind: Any) -> bool:
            return isinstance(kind, type) and isinstance(layer.module, kind)

        # A tied weight has several owners.
        fitting = [owner for owner in owners if stack and fits(owner, stack[-1][1])]
        unseen = [owner for owner in fitting if owner not in self._by_path.values()]
        layer: Layer | None = self._by_path.get(stack[-1][0]) if stack else None
        layer = layer or (unseen or fitting or owners)[0]
        for path, kind in reversed(stack):
            above: Layer | None = layer
            while above and not fits(above, kind):
                above = above.parent
            if above:
                self._by_path.setdefault(path, above)
                layer = above.parent
        layer = layer and layer.nearest_callable()
        # Ops outside any traced module belong to the module whose forward was compiled.
        if layer and (self._outermost is None or _depth(layer) < _depth(self._outermost)):
            self._outermost = layer

    def enter(self, node: fx.Node) -> None:
        found = [self._by_path.get(path) for path, _ in _module_stack(node)]
        wanted = [layer for layer in (self._outermost or self._caller, *found) if layer]
        current, frame = list[Frame](), self._thread.frame
        while frame:
            current.insert(0, frame)
            frame = frame.parent
        for depth, layer in enumerate(wanted):
            if depth < len(current) and current[depth].layer is layer:
                frame = current[depth]
            else:
                current = []
                frame = Frame(layer, self._layers, frame, self._identify, originals=self._originals)
                if self._uses:
                    self._uses.note_call(layer)
        self._thread.frame = frame
