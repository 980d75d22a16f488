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

    start: int
    numel: int
    # This rank's place among those that share the parameter, and their number.
    part: int
    parts: int
    # The values that the optimizer updates, and the key of its state.
    values: torch.Tensor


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
        self.parameter_ids = set(map(id, parameters))
        self.gradients_are_ready = self.is_updating = False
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
    def find_slice(self, parameter: Any) -> Slice | None:
        """Return this rank's slice of a parameter, or None if the ranks do not cut it up."""

    @abstractmethod
    def gradient(self, parameter: Any) -> torch.Tensor | None:
        """Return this rank's reduced gradient, as the update begins. Never communicate."""

    @contextlib.contextmanager
    def _wrap_update(self) -> Iterator[None]:
        # On the instance, so that it lies outside a CUDA graph that Megatron puts around the call.
        attributes, update = vars(self.owner), getattr(self.owner, self._method)
        before = attributes.get(self._method)

        @functools.wraps(update)
        def tell_and_update(*args: Any, **kwargs: Any) -> Any:
            self.gradients_are_ready = self.is_updating = True
            try:
                for follower in self.followers.members:
                    follower.before(self)
                self.gradients_are_ready = False
                result = update(*args, **kwargs)
                for follower in self.followers.members:
                    follower.after(self, result)
                return result
            finally:
                self.gradients_are_ready = self.is_updating = False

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
    return next((each for each in reversed(followed) if id(parameter) in each.parameter_ids), None)


def find_slice(parameter: Any) -> Slice | None:
    trainer = find_trainer(parameter)
    return trainer.find_slice(parameter) if trainer else None
