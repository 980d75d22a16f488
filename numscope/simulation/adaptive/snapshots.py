"""Takes snapshots in the background, while the next forward and backward passes run."""

from collections.abc import MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from numscope.errors import InputError
from numscope.kernels.transfer import Transfer
from numscope.simulation.adaptive.state import VALUES, Tree, is_held
from numscope.tracing import torch_private


class Snapshots:
    """A snapshot is pending until its step's loss is known. Only a good one is stored."""

    def __init__(
        self, storage: MutableMapping[int, Tree], keep: int, optimizers: Sequence[Optimizer]
    ) -> None:
        self._storage, self._keep = storage, keep
        # One copies and one writes, so that a slow disk does not hold the optimizer back.
        self._threads = ThreadPoolExecutor(2, "numscope-snapshots")
        self._pending: tuple[int, Future[Tree]] | None = None
        # What is being copied, each with its count of changes.
        self._sources: list[tuple[Tensor, int]] = []
        self._storing: Future[None] | None = None
        self._handles = [o.register_step_pre_hook(self._finish_copy) for o in optimizers]

    @property
    def has_pending(self) -> bool:
        return self._pending is not None

    def take(self, step: int, tree: Tree) -> None:
        held = _held_in(tree)
        # Made here, so that they mark this point of the training stream.
        transfers = {device: Transfer(device) for device in {x[VALUES].device for x in held}}
        self._sources = [(x[VALUES], torch_private.tensor_version(x[VALUES])) for x in held]

        def copy() -> Tree:
            for place in held:
                x = place[VALUES]
                place[VALUES] = x.clone() if x.is_cpu else transfers[x.device].fetch(x)[0]
            return tree

        self._pending = step, self._threads.submit(copy)

    def keep_if(self, good: bool) -> None:
        """Store the pending snapshot if the step that began from it had a good loss."""
        if self._pending:
            self.wait()
            (step, copied), self._pending = self._pending, None
            if good:
                self._storing = self._threads.submit(self._store, step, copied.result())

    def wait(self) -> None:
        """Wait until the threads are idle, and raise what failed there."""
        self._finish_copy()
        storing, self._storing = self._storing, None
        if storing:
            storing.result()

    def steps(self) -> list[int]:
        self.wait()
        return sorted(self._storage)

    def go_back_to(self, step: int) -> Tree:
        """Return a step's snapshot, and drop the later ones."""
        later = [other for other in self.steps() if other > step]
        tree, self._pending = self._storage[step], None
        for other in reversed(later):
            del self._storage[other]
        return tree

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._pending = None
        try:
            self.wait()
        finally:
            self._threads.shutdown()

    def _finish_copy(self, *_: Any) -> None:
        pending, sources, self._sources = self._pending, self._sources, []
        if pending is None:
            return
        self._pending = None
        pending[1].result()
        # Whether or not the copy had finished by then, so that the error does not come by chance.
        if any(torch_private.tensor_version(x) != version for x, version in sources):
            raise InputError(
                "A parameter was changed in place between update() and the optimizer's step, "
                "while its snapshot is taken. Call update() last in the step, or call wait() "
                "before the change."
            )
        self._pending = pending

    def _store(self, step: int, tree: Tree) -> None:
        self._storage[step] = tree
        for old in sorted(self._storage)[: -self._keep]:
            del self._storage[old]


def _held_in(tree: Any) -> list[Tree]:
    if is_held(tree):
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    return [x for value in tree for x in _held_in(value)] if isinstance(tree, list | tuple) else []
