"""What numscope needs to know of a trainer, and the wrapper that tells of its updates."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from numscope.tracing.runtime import SharedPatch

# The trainers that some step clock follows.
followed: list["Trainer"] = []


class Slice(NamedTuple):
    """The run of a flattened parameter that this rank updates. It may be empty."""

    # This rank's place among those that share the parameter, and their number.
    part: int
    parts: int
    start: int = 0
    numel: int = 0
    # The flat tensor that the optimizer updates, and where the slice lies in that.
    master: torch.Tensor | None = None
    offset: int = 0

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        """Cut the slice out of `master`, or out of its state in the optimizer."""
        return flat.detach()[self.offset : self.offset + self.numel]


class Follower(NamedTuple):
    """Functions that must not raise, as they run inside the trainer's update."""

    # The gradients are reduced. They still hold the loss scale, and are not clipped.
    before: Callable[["Trainer"], None]
    # The update is over, or was skipped. This also gets what the trainer's method returned.
    after: Callable[["Trainer", Any], None]


class Trainer(ABC):
    """`method` of `owner` unscales and clips the gradients, and updates the weights or skips."""

    def __init__(self, owner: Any, method: str, parameters: Iterable[torch.Tensor]) -> None:
        self.owner, self._method = owner, method
        self.parameters = {id(parameter): parameter for parameter in parameters}
        # By the parameter's id, if the ranks cut the parameters up.
        self.slices: dict[int, Slice] = {}
        self.is_updating = self._gradients_are_ready = False
        self._gradients: dict[int, torch.Tensor | None] | None = None
        self.followers = SharedPatch[Follower](self._wrap_update)

    @classmethod
    @abstractmethod
    def find_all(cls) -> list["Trainer"]:
        """Search the process for trainers of this kind."""

    @staticmethod
    @abstractmethod
    def may_count() -> bool:
        """Return whether a trainer of this kind, built or not yet, will have an `iteration`."""

    @property
    @abstractmethod
    def iteration(self) -> int | None:
        """The trainer's number for this step, from 0, if it keeps one."""

    @property
    @abstractmethod
    def loss_scale(self) -> torch.Tensor | None:
        """The factor in this step's loss, or None if the trainer scales no loss."""

    @property
    @abstractmethod
    def optimizers(self) -> list[Optimizer]:
        """torch's optimizers inside it."""

    @abstractmethod
    def outcome(self, result: Any) -> tuple[bool, Any]:
        """Return whether the update was skipped, and the whole model's gradient norm, if known."""

    @abstractmethod
    def list_gradients(self) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        """Yield parameters, each with its reduced gradient or this rank's slice of that."""

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        # At other times it may be unreduced, unscaled or clipped.
        if not self._gradients_are_ready:
            return None
        if self._gradients is None:
            self._gradients = {id(owner): found for owner, found in self.list_gradients()}
        if (own := self.slices.get(id(parameter))) and not own.numel:
            return parameter.new_empty(0)
        return self._gradients.get(id(parameter))

    @contextlib.contextmanager
    def _wrap_update(self) -> Iterator[None]:
        # On the instance, so that it lies outside a CUDA graph that Megatron puts around the call.
        attributes, update = vars(self.owner), getattr(self.owner, self._method)
        before = attributes.get(self._method)

        @functools.wraps(update)
        def tell_and_update(*args: Any, **kwargs: Any) -> Any:
            self.is_updating = self._gradients_are_ready = True
            try:
                for follower in self.followers.members:
                    follower.before(self)
                # The trainer frees its gradients as it goes.
                self._gradients_are_ready, self._gradients = False, None
                result = update(*args, **kwargs)
                for follower in self.followers.members:
                    follower.after(self, result)
                return result
            finally:
                self.is_updating = self._gradients_are_ready = False

        attributes[self._method] = tell_and_update
        followed.append(self)
        try:
            yield
        finally:
            followed.remove(self)
            # The script may have wrapped it in turn, or removed it.
            if attributes.get(self._method) is tell_and_update:
                del attributes[self._method]
                attributes.update({self._method: before} if before else {})


def find_trainer(parameter: Any) -> Trainer | None:
    return next((each for each in reversed(followed) if id(parameter) in each.parameters), None)


def find_slice(parameter: Any) -> Slice | None:
    trainer = find_trainer(parameter)
    return trainer.slices.get(id(parameter)) if trainer else None
