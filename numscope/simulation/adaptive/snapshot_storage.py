"""Keeps snapshots in a folder, as a dict keeps them in the host's memory."""

import os
import re
from collections.abc import Iterator, MutableMapping
from pathlib import Path

import torch

from numscope.config.user_files import expanded
from numscope.errors import InputError, StoreError
from numscope.simulation.adaptive.state import Tree
from numscope.store.filesystem.files import sync_folder


class SnapshotFolder(MutableMapping[int, Tree]):
    """One file for each step and rank. It gets its name only once all of it is on the disk."""

    def __init__(self, folder: str | os.PathLike[str], rank: int) -> None:
        self._folder, self._suffix = expanded(folder), f".rank-{rank}.pt"
        self._unfinished = self._folder / f"unfinished.rank-{rank}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._failure(error) from error

    def __iter__(self) -> Iterator[int]:
        pattern = rf"step-(\d+){re.escape(self._suffix)}"
        names = (re.fullmatch(pattern, path.name) for path in self._folder.iterdir())
        return (int(name[1]) for name in names if name)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, step: int, tree: Tree) -> None:
        try:
            with self._unfinished.open("wb") as file:
                torch.save(tree, file)
                file.flush()
                os.fsync(file.fileno())
            self._check_loadable()
            self._unfinished.replace(self._path(step))
            # The new name must be durable before an older snapshot is dropped.
            sync_folder(self._folder)
        except (OSError, RuntimeError) as error:
            raise self._failure(error) from error
        finally:
            self._unfinished.unlink(missing_ok=True)

    def __getitem__(self, step: int) -> Tree:
        try:
            return torch.load(self._path(step), map_location="cpu", weights_only=True)
        except Exception as error:
            raise StoreError(
                f"Cannot load {self._path(step)}: {str(error)[:200]}. Delete it to resume from "
                "the snapshot before."
            ) from error

    def __delitem__(self, step: int) -> None:
        self._path(step).unlink(missing_ok=True)

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:09}{self._suffix}"

    def _check_loadable(self) -> None:
        """Refuse objects that a safe load would refuse, now and not when they are needed."""
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(self._unfinished):
            raise InputError(
                f"A snapshot on disk may hold tensors and plain values only, not {unsafe[0]}. "
                "Change the state_dict that holds it, or keep snapshots in memory."
            )

    def _failure(self, error: Exception) -> StoreError:
        return StoreError(
            f"Cannot write a snapshot to {self._folder}: {error}. Free some room, or choose "
            "another folder."
        )
