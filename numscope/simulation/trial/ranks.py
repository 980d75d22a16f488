"""Keeps the ranks of a trial in step, and tells each run's workers where to meet."""

import contextlib
import datetime
import json
import os
import socket
from typing import Any

import torch.distributed

from numscope.errors import InputError, NumscopeError

# A rank that is silent for so long has died. Rank 0 may be deleting a large checkpoint.
_PATIENCE = datetime.timedelta(minutes=5)


class LostRankError(NumscopeError):
    pass


class Ranks:
    """Under torchrun each process of the trial has one worker. Else one process has them all."""

    def __init__(self, nproc_per_node: int | None) -> None:
        self._store: Any = None
        self._rounds, self._starts_ranks = 0, nproc_per_node is not None
        self.rank, self._processes = 0, 1
        is_launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        if is_launched and self._starts_ranks:
            raise InputError("torchrun has started the ranks already. Leave out --nproc-per-node.")
        self._meets = is_launched or self._starts_ranks
        if is_launched:
            meeting = torch.distributed.rendezvous("env://", timeout=_PATIENCE)
            store, self.rank, self._processes = next(meeting)
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._store = torch.distributed.PrefixStore(f"numscope-trial/{attempt}", store)
        self.world_size = nproc_per_node or self._processes
        self.here = [self.rank] if is_launched else list(range(self.world_size))

    def gather(self, value: Any = None) -> list[Any]:
        """Return each process's value, which JSON can hold. All must call it in the same order."""
        if self._store is None:
            return [value]
        self._rounds += 1
        try:
            self._store.set(f"{self._rounds}/{self.rank}", json.dumps(value))
            found = self._store.multi_get([f"{self._rounds}/{r}" for r in range(self._processes)])
            self._store.delete_key(f"{self._rounds - 1}/{self.rank}")
        except RuntimeError as error:
            raise LostRankError(f"Another rank of the trial has stopped: {error}") from None
        return [json.loads(text) for text in found]

    def leave(self) -> None:
        """Wait for the others, as rank 0 may be the one that serves their last answers."""
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._store.set(f"left/{self.rank}", "")
                if not self.rank:
                    keys = [f"left/{rank}" for rank in range(self._processes)]
                    self._store.wait(keys, datetime.timedelta(seconds=5))

    def environments(self) -> dict[int, dict[str, str]]:
        """Return the variables of each worker here, for a new run."""
        if not self._meets:
            return {0: dict(os.environ)}
        # A store of the run's own: the keys of an earlier run would name ranks that are gone.
        port = self.gather(None if self.rank else _free_port())[0]
        shared = {**os.environ, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
        if not self._starts_ranks:
            return {self.rank: shared}
        shared = {"OMP_NUM_THREADS": "1", **shared, "MASTER_ADDR": "127.0.0.1", "GROUP_RANK": "0"}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self.world_size))
        # Frameworks take this to mean that the ranks exist already.
        shared["TORCHELASTIC_RUN_ID"] = "none"
        return {r: shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(r)) for r in self.here}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
