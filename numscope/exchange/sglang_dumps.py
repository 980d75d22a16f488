"""Imports the files of SGLang's dumper as a trace. Each holds one `value` and its `meta`."""

import collections
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from numscope.display.progress import report_and_log
from numscope.errors import InputError
from numscope.exchange.entries import ImportResult, Skipped, skip_reason
from numscope.exchange.readers.tensor_files import open_tensor_file
from numscope.kernels.reference.sketch import sketch
from numscope.schema.jobs import Details
from numscope.schema.traces import WHOLE_WEIGHT_VALUES
from numscope.store.filesystem import Location
from numscope.store.write.traces import TraceWriter

# What the dumper's hooks name a module's tensors. It names the batch's own fields apart.
_HOOKED = re.compile(r"non_intrusive__(?:(.*)\.)?(inputs\..+|output(?:\..+)?)")
_BATCH = {"input_ids", "positions", "position_ids", "seq_lens", "req_pool_indices"}
_BATCH |= {"cu_seqlens_q", "cu_seqlens_kv"}


@dataclass(frozen=True)
class _Dump:
    path: Path
    file: str
    step: int
    order: int
    name: str
    is_gradient: bool
    layer: int | None

    @property
    def place(self) -> tuple[str, str]:
        """The module, and `output`, `inputs.0` or the like. A dump by hand is a module's output."""
        if hooked := _HOOKED.fullmatch(self.name):
            return hooked[1] or "", hooked[2]
        if self.name in _BATCH:
            return "", f"inputs.{self.name}"
        return self.name if self.layer is None else f"layers.{self.layer}.{self.name}", "output"


def is_sglang_dump(path: Path) -> bool:
    return "___dump_index=" in path.name


def import_dumps(files: Mapping[Path, str], store: Location, result: ImportResult) -> None:
    """Write the dumps as the trace `result.run`, which replaces an earlier one of that name."""
    if len({path.parent for path in files}) > 1 or not all(map(is_sglang_dump, files)):
        raise InputError(
            "Import one folder of SGLang's dumps at a time, with no other files in it."
        )
    ranks, world_size = collections.defaultdict(list), 1
    for done, (path, file) in enumerate(files.items(), 1):
        try:
            content = open_tensor_file(path).content  # type: ignore[attr-defined]
            meta, is_tensor = content["meta"], isinstance(content["value"], torch.Tensor)
            if is_tensor and meta.get("recompute_status") != "recompute":
                name = str(meta["name"])
                about = name.removeprefix("grad__"), name.startswith("grad__"), meta.get("layer_id")
                dump = _Dump(path, file, int(meta["step"]), int(meta["dump_index"]), *about)
                ranks[rank := int(meta["rank"])].append(dump)
                world_size = max(world_size, rank + 1, int(meta.get("world_size", 1)))
        except Exception as error:
            result.skipped.append(Skipped(file, skip_reason(error)))
        report_and_log("Reading files", done, len(files))
    details, job = Details(result.run, "", "", world_size, None, None), secrets.token_hex(4)
    if any(len({dump.order for dump in dumps}) < len(dumps) for dumps in ranks.values()):
        raise InputError("The folder holds dumps of several jobs. Dump into an empty one.")
    for rank, dumps in sorted(ranks.items()):
        writer, is_done = TraceWriter(store, details, {"source": "sglang"}, job, rank), False
        try:
            if bad := sum(skipped.failed for skipped in result.skipped):
                writer.add("gap", f"{bad:,} of its files could not be imported.")
            for index, step in enumerate(sorted({dump.step for dump in dumps})):
                own = sorted((dump for dump in dumps if dump.step == step), key=lambda d: d.order)
                _Step(writer, index, own).write()
            result.imported, is_done = result.imported + len(dumps), True
        finally:
            writer.close("closed" if is_done else None)


class _Step:
    """Rebuilds one step's tree of calls, which the dumps give only by their order."""

    def __init__(self, writer: TraceWriter, index: int, dumps: Iterable[_Dump]) -> None:
        self._writer, self._index, self._dumps = writer, index, list(dumps)
        self._returning = {d.place[0] for d in self._dumps if d.place[1].startswith("output")}
        # Each call's module and the slots that it has filled; and the calls that are running.
        self._calls: list[tuple[str, set[str]]] = []
        self._running: list[int] = []
        self._latest = self._returns = 0

    def write(self) -> None:
        self._writer.add("pass", any(dump.is_gradient for dump in self._dumps))
        self._begin("")
        awaiting = collections.defaultdict[str, list[int]](list)
        for dump in self._dumps:
            module, slot = dump.place
            if dump.name.startswith("param__"):
                self._weight(dump)
            elif dump.is_gradient:
                # An input's gradient is the sum over all its uses, and not this module's own.
                if calls := awaiting[dump.name]:
                    self._tensor(calls.pop(), "grad_outputs", slot, dump)
            elif slot.startswith("output"):
                awaiting[dump.name].append(call := self._call_for(module, slot))
                self._tensor(call, "outputs", slot, dump)
                self._end(call)
            elif module or slot not in self._calls[0][1]:
                name = re.sub(r"^inputs\.(?=\D)", "", slot).replace("inputs.", "args.", 1)
                self._tensor(self._call_for(module, slot), "inputs", name, dump)
        self._end(0)
        self._writer.commit()

    def _call_for(self, module: str, slot: str) -> int:
        own, slots = self._calls[self._latest]
        is_output = slot.startswith("output")
        running = [call for call in self._running if self._calls[call][0] == module]
        has_returned = any(each.startswith("output") for each in slots)
        if not module:
            call = 0
        elif own == module and slot not in slots and (is_output or not has_returned):
            call = self._latest
        else:
            call = running[-1] if is_output and running else self._begin(module)
        self._calls[call][1].add(slot)
        self._latest = call if module else self._latest
        return call

    def _begin(self, module: str) -> int:
        # A call whose output is not dumped ends where one outside its module begins.
        while len(self._running) > 1:
            outer = self._calls[self._running[-1]][0]
            if outer in self._returning or module.startswith(f"{outer}."):
                break
            self._end(self._running[-1])
        self._writer.add("module", module, "", {})
        parent = self._running[-1] if self._running else None
        self._writer.add("call", self._index, parent, module, None, {})
        self._running.append(len(self._calls))
        self._calls.append((module, set()))
        return self._running[-1]

    def _end(self, call: int) -> None:
        while call in self._running:
            self._writer.add("return", self._index, self._running.pop(), self._returns)
            self._returns += 1

    def _tensor(self, call: int, kind: str, name: str, dump: _Dump) -> None:
        stored = self._store(open_tensor_file(dump.path).load("value"))
        self._writer.add("tensor", self._index, call, kind, name, stored)

    def _weight(self, dump: _Dump) -> None:
        values, full_name = open_tensor_file(dump.path).load("value"), dump.name[len("param__") :]
        whole = self._store(values, values.numel() <= WHOLE_WEIGHT_VALUES)
        stored = [whole, *map(self._store, sketch(values))]
        module, _, name = full_name.rpartition(".")
        if dump.is_gradient:
            self._writer.add("weight_gradient", self._index, full_name, stored)
        else:
            self._writer.add("module", module, "", {})
            self._writer.add("weight", self._index, full_name, module, name, False, stored)

    def _store(self, values: torch.Tensor, keep: bool = True) -> Any:
        return (*self._writer.put(values, values.nbytes if keep else None), [], False)
