"""Lets a GPU's activations and gradients wait, so that one launch reads many.

A tensor may be overwritten or freed while it waits, and a custom kernel can do that without torch's
knowledge. So each place is first on trial: its tensors are read at once, and their checksums are
taken again when they would have been read. Later ones wait only as long as those stayed the same.
"""

import math
import threading
from typing import Any, NamedTuple

import torch

from numscope.health.extremes import ExtremesLog, Places
from numscope.kernels.extremes.keys import Memory
from numscope.kernels.extremes.readings import Queue, find_gpu_memory, find_memory
from numscope.kernels.transfer import Readings
from numscope.schema.naming import in_sentence
from numscope.tracing import torch_private
from numscope.tracing.error_log import ErrorLog

# The tensors that wait may hold this share of their GPU's memory.
SHARE = 1 / 256


class _Waiting(NamedTuple):
    # It shares the tensor's memory and version, but outlives a new `.data`, and holds no graph.
    alias: torch.Tensor
    memory: Memory
    version: int
    place: int
    # The number of tensors that had come with it.
    turn: int
    # Its index among the extremes, or on trial that of its checksum among the readings.
    number: int
    is_trial: bool


class _Trial(NamedTuple):
    place: int
    turns: int
    # The indices of the two checksums.
    before: int
    after: int


class WaitingTensors:
    def __init__(self, places: Places, errors: ErrorLog) -> None:
        self._places, self._errors, self._log = places, errors, ExtremesLog()
        self.is_allowed = True
        # For each place that has had its trial, the turns that a tensor may wait. 0 is for good.
        self._turns: dict[int, int] = {}
        self._trials: dict[Readings, list[_Trial]] = {}
        self._waiting: list[_Waiting] = []
        self._turn, self._deadline, self._bytes, self._room = 0, math.inf, 0, 0
        # The device and the stream of those that wait, and the last backward pass that had any.
        self._where: tuple[torch.device, Any] = torch.device("meta"), None
        self._backward = -1
        # With several GPUs, backward runs on several threads.
        self._lock = threading.RLock()

    def begin_step(self, log: ExtremesLog) -> None:
        self._log = log
        for readings in [own for own in self._trials if own.arrived]:
            sums = readings.values()
            for place, turns, before, after in self._trials.pop(readings):
                is_same = sums[before] == sums[after] and self._turns.get(place) != 0
                self._turns[place] = max(turns, self._turns.get(place, 0)) if is_same else 0

    def add(self, x: torch.Tensor, place: int) -> int | None:
        """Return the index that a tensor's extremes will have, or None if it must be read now."""
        if not (self.is_allowed and (memory := find_gpu_memory(x))) or x.is_inference():
            return None
        with self._lock:
            if (where := (x.device, _stream(x.device))) != self._where:
                if self._waiting:
                    return None
                self._where, self._room = where, find_room(x.device)
            # A view holds all the memory of its base.
            size, turns = x.untyped_storage().nbytes(), self._turns.get(place)
            waits = turns != 0 and 2 * size <= self._room
            if self._turn >= self._deadline or self._bytes + size * waits > self._room:
                self.read()
            self._turn += 1
            if not waits:
                return None
            alias, version = x.detach(), torch_private.tensor_version(x)
            number = self._log.found.reserve() if turns else self._checksum(alias)
            own = _Waiting(alias, memory, version, place, self._turn, number, not turns)
            self._waiting.append(own)
            self._bytes += size
            self._deadline = min(self._deadline, self._turn + (turns or math.inf) - 1)
            if (backward := torch_private.backward_pass_number()) not in (-1, self._backward):
                # Clipping and the optimizer write to the gradients.
                self._backward = backward
                torch_private.after_backward(self._errors.guarded(self.read))
            return number if turns else None

    def read(self, *_: Any) -> None:
        """Read the tensors that wait. One that has changed is left unread."""
        if not self._waiting:
            return
        with self._lock, torch_private.Isolated():
            waiting, self._waiting, self._deadline, self._bytes = self._waiting, [], math.inf, 0
            device, stream = self._where
            # Another stream would not wait for our read before it wrote.
            is_in_order = _stream(device) == stream
            queue: Queue = {}
            for alias, memory, version, place, turn, number, is_trial in waiting:
                is_same = torch_private.tensor_version(alias) == version
                if not (is_in_order and is_same and find_memory(alias) == memory):
                    self._turns[place] = 0
                    if not is_trial:
                        self._missed(place)
                    continue
                if stream is not None:
                    # Its memory may be another stream's, which could else reuse it too early.
                    alias.record_stream(stream)
                if is_trial:
                    trial = _Trial(place, self._turn - turn + 1, number, self._checksum(alias))
                    self._trials.setdefault(self._log.readings, []).append(trial)
                else:
                    queue[number] = memory
            self._log.found.read_on_gpu(device, queue)

    def _checksum(self, x: torch.Tensor) -> int:
        words = x.as_strided((x.numel(),), (1,)).view(torch.int32)
        return self._log.readings.add(words.sum(dtype=torch.int32))

    def _missed(self, place: int) -> None:
        module, role, _ = self._places.all[place]
        message = (
            f"The {role} of {in_sentence(module)} was NOT WATCHED once, as it or its stream "
            "changed before it was read. From now on it is read at once."
        )
        self._errors.notice("watch_skipped", message, once=place, module=module, role=role)


def find_room(device: torch.device) -> int:
    return int(SHARE * torch.cuda.get_device_properties(device).total_memory)


def _stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None
