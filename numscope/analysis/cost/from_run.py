"""Works out a model's architecture from the shapes that one step of a run recorded."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from numscope.analysis.cost.architecture import (
    BF16,
    FP32,
    PARTS,
    Architecture,
    AttentionShape,
    Matrix,
    ModelBlock,
    Norm,
    Split,
)
from numscope.errors import InputError
from numscope.formats.roles import RoleKind, role_named
from numscope.schema.naming import QUERY_KEY_NORM, any_expert_glob, describe, enclosing_block
from numscope.store.read.run import RunReader

Row = dict[str, Any]
_FIRST, _LAST = "<first>", "<last>"
_OWN_MODEL = "Capture a model of linear layers, experts, embeddings, norms and self-attention"
_OR_A_CONFIG = "or give the model's config.json."
_NARROWING = ("include", "exclude", "ranks", "roles", "skip_padding", "merge_micro_batches")

# The first step that has parameters, and of that each rank's first micro-batch.
_QUERY = """
    WITH chosen AS (
        SELECT step, attempt FROM tensors WHERE role = 'param' ORDER BY step, attempt DESC LIMIT 1
    )
    SELECT rank, module, role, name, call, expert, placement, shard, tokens, dtype, shape, numel,
           min, max, l1
    FROM tensors JOIN chosen USING (step, attempt)
    WHERE role IN ('param', 'param_grad')
       OR (role IN ('weight', 'input', 'query', 'key', 'value') AND training)
    QUALIFY role LIKE 'param%' OR micro_batch = min(
        CASE WHEN role = 'weight' THEN micro_batch END) OVER (PARTITION BY rank)
    ORDER BY rank, execution_order
"""


def read_run(run: RunReader) -> Architecture:
    rows = _first_step(run)
    parameters = _whole_parameters(run, rows)
    model = _BlockBuilder(run, parameters, _operands(rows)).model()
    held = sum(row["numel"] for row in parameters.values())
    if model.parameters != held:
        problem = f"its products account for {model.parameters:,} of its {held:,} parameters"
        raise _refusal(run, problem, _OWN_MODEL)
    return model


def _refusal(run: RunReader, problem: str, fix: str) -> InputError:
    return InputError(f"Cannot model run {run.name!r}: {problem}. {fix}, {_OR_A_CONFIG}")


def _first_step(run: RunReader) -> list[Row]:
    """The tensors of one step, if their shapes are those of a whole model in training."""
    narrowed = [key for key in _NARROWING if run.config.get(key)]
    for section in (run.config.get("layers") or {}).values():
        narrowed += [f"layers: {key}" for key in ("steps", "roles") if section.get(key)]
    if narrowed:
        problem = f"it was captured with `{narrowed[0]}`, so its shapes may not be the model's"
        raise _refusal(run, problem, "Capture one step without that")
    rows = run.rows(_QUERY)
    if not any(row["role"] == "weight" for row in rows):
        problem = "no step has both its parameters and its products"
        raise _refusal(run, problem, "Capture a whole training step")
    if len({row["rank"] for row in rows}) < run.info.world_size:
        problem = f"some of its {run.info.world_size} ranks did not record its first step"
        raise _refusal(run, problem, "Capture every rank into one store")
    for row in rows:
        placements = set((row["placement"] or "replicate").split(","))
        if row["role"] == "weight" and placements != {"replicate"}:
            problem = f"{row['name']} is cut by tensor or expert parallelism"
            raise _refusal(run, problem, "Capture one step with DDP, FSDP or one process")
    trained = {row["name"] for row in rows if row["role"] == "param_grad"}
    for row in rows:
        # An expert may have got no token. DeepSpeed shows no gradient at all.
        idle = describe(row["module"]).expert is not None or not trained
        if row["role"] == "param" and row["name"] not in trained and not idle:
            problem = f"{row['name']} got no gradient, and only full training is modelled"
            raise _refusal(run, problem, "Capture a step that trains every parameter")
    return rows


def _operands(rows: list[Row]) -> list[Row]:
    """The operands of the first rank that ran each layer, in the order in which they ran."""
    ranks: dict[str, int] = {}
    return [
        row
        for row in rows
        if role_named(row["role"]).kind is RoleKind.OPERAND
        and ranks.setdefault(enclosing_block(row["module"]), row["rank"]) == row["rank"]
    ]


def _whole_parameters(run: RunReader, rows: list[Row]) -> dict[str, Row]:
    """Each parameter by its name, with the `numel` of all its shards together."""
    pieces: dict[str, dict[int | None, Row]] = defaultdict(dict)
    for row in rows:
        if row["role"] == "param":
            first = pieces[row["name"]].setdefault(row["shard"], row)
            if any(first[key] != row[key] for key in ("numel", "min", "max")):
                problem = f"ranks hold different values of {row['name']}, as pipeline stages do"
                raise _refusal(run, problem, "Capture each stage with `first_layer`")
    return {
        name: next(iter(found.values())) | {"numel": sum(row["numel"] for row in found.values())}
        for name, found in pieces.items()
    }


class _BlockBuilder:
    """Sorts a step's operands and parameters into blocks. Each parameter is claimed once."""

    def __init__(self, run: RunReader, parameters: dict[str, Row], operands: list[Row]) -> None:
        self._run, self._unclaimed = run, dict(parameters)
        self._mixed = any(row["dtype"] != "float32" for row in parameters.values())
        self._rows: dict[str, list[Row]] = {_FIRST: []}
        for row in operands:
            in_layer = describe(row["module"]).layer is not None
            outside = (
                _LAST
                if len(self._rows) > 1 or describe(row["module"]).component == "head"
                else _FIRST
            )
            self._rows.setdefault(
                enclosing_block(row["module"]) if in_layer else outside, []
            ).append(row)
        self._rows[_LAST] = self._rows.pop(_LAST, [])
        weights = [row for row in operands if row["role"] == "weight"]
        self._entry = next((row for row in weights if row["expert"] is None), weights[0])
        key = any_expert_glob(self._entry["name"] or "")
        self._tokens = sum(r["tokens"] for r in weights if any_expert_glob(r["name"] or "") == key)
        self._queries = [row["shape"] for row in operands if row["role"] == "query"]

    def model(self) -> Architecture:
        blocks = {key: self._block(rows) for key, rows in self._rows.items()}
        layers = [blocks[key] for key in blocks if key not in (_FIRST, _LAST)]
        hidden = (layers[0].matrices[0].inputs if layers else None) or self._entry["shape"][1]
        self._add_the_rest(blocks, hidden)
        first, *layers, last = blocks.values()
        sequence = self._queries[0][-2] if self._queries else 1
        model = Architecture(f"run {self._run.name}", hidden, first, tuple(layers), last)
        batch = max(self._tokens // sequence, 1)
        return replace(model, sequence=sequence, micro_batch=batch, notes=_notes(model))

    def _block(self, rows: list[Row]) -> ModelBlock:
        uses: dict[str, list[Row]] = defaultdict(list)
        sources, source = dict[str, str](), ""
        for row in rows:
            if row["role"] == "input":
                # Equal statistics tell that two matrices multiply the same tensor.
                source = repr([row[key] for key in ("numel", "min", "max", "l1")])
            elif row["role"] == "weight":
                if row["call"] and row["expert"] is None:
                    problem = f"{row['name']} is used several times in one pass"
                    raise _refusal(self._run, problem, "Capture a model that uses it once")
                key = any_expert_glob(row["name"] or row["module"])
                uses[key].append(row)
                sources.setdefault(key, source)
        numbers = {text: str(i) for i, text in enumerate(dict.fromkeys(sources.values()))}
        matrices = [self._matrix(key, uses[key], numbers[sources[key]]) for key in uses]
        attention = self._attention(
            [row for row in rows if row["role"] in ("query", "key", "value")]
        )
        return _with_splits(matrices, attention)

    def _matrix(self, key: str, uses: list[Row], source: str) -> Matrix:
        outputs, inputs = uses[0]["shape"]
        own = self._claim(key)
        biases = self._claim(re.sub(r"weight$", "bias", key)) + self._claim(f"{key}_bias")
        part, rows = (
            describe(uses[0]["module"]).component,
            sum(row["tokens"] for row in uses) / self._tokens,
        )
        return Matrix(
            tuple(dict.fromkeys(row["module"] for row in [*uses, *own])),
            part if part in (*PARTS, "router", "head") else "other",
            outputs,
            inputs,
            "outputs" if part == "head" else None,
            source,
            bias=bool(biases),
            experts=max(sum(row["numel"] for row in own) // (outputs * inputs), 1),
            rows=rows,
            tied=not own,
            dtype=FP32
            if self._mixed and uses[0]["dtype"] == "float32" and part == "router"
            else BF16,
        )

    def _claim(self, key: str) -> list[Row]:
        names = (
            [key] if "*" not in key else [n for n in self._unclaimed if any_expert_glob(n) == key]
        )
        return [self._unclaimed.pop(name) for name in names if name in self._unclaimed]

    def _attention(self, rows: list[Row]) -> AttentionShape | None:
        if not rows:
            return None
        shapes = {row["role"]: row["shape"] for row in rows}
        regular = len(rows) == len(shapes) == 3 and all(len(s) == 4 for s in shapes.values())
        if not regular or {shape[2] for shape in shapes.values()} != {self._queries[0][-2]}:
            problem = f"{rows[-1]['module']} is not its layer's one attention over the sequence"
            raise _refusal(self._run, problem, _OWN_MODEL)
        query, key, value = (shapes[role] for role in ("query", "key", "value"))
        return AttentionShape(rows[0]["module"], query[1], key[1], key[3], value[3])

    def _add_the_rest(self, blocks: dict[str, ModelBlock], hidden: int) -> None:
        """Add embeddings, norms, and any other parameter that is in no GEMM."""
        modules: dict[str, list[Row]] = defaultdict(list)
        for row in self._unclaimed.values():
            modules[row["module"]].append(row)
        for module, rows in modules.items():
            sizes, layer = [row["numel"] for row in rows], enclosing_block(module)
            key, is_flat = layer if layer in blocks else _LAST, len(rows[0]["shape"]) < 2
            is_table = describe(module).component == "embedding" or (
                not is_flat and layer not in blocks
            )
            if is_table and len(rows) == 1 and len(rows[0]["shape"]) <= 2:
                width = hidden if is_flat else rows[0]["shape"][1]
                first = blocks[_FIRST]
                # Only the vocabulary, which comes first, is cut.
                cut: Split = None if any(m.source is None for m in first.matrices) else "outputs"
                table = Matrix((module,), "embedding", sizes[0] // width, width, cut, None)
                blocks[_FIRST] = replace(first, matrices=(*first.matrices, table))
            elif any(sum(size > 1 for size in row["shape"]) > 1 for row in rows):
                problem = f"{module} has a weight that is in no captured matrix product"
                raise _refusal(self._run, problem, _OWN_MODEL)
            elif describe(module).component == "norm" and len(sizes) <= 2 and len(set(sizes)) == 1:
                rows_a_token = _norm_rows(module, sizes[0], hidden, blocks[key].attention)
                norm = Norm(sizes[0], rows_a_token, bias=len(sizes) == 2)
                blocks[key] = replace(blocks[key], norms=(*blocks[key].norms, norm))
            else:
                blocks[key] = replace(blocks[key], loose=blocks[key].loose + sum(sizes))


def _norm_rows(module: str, width: int, hidden: int, attention: AttentionShape | None) -> int:
    found = QUERY_KEY_NORM.search(module)
    if not found or not attention or width != attention.key_width or width == hidden:
        return 1
    return attention.heads if found[1][0] == "q" else attention.key_heads


def _with_splits(matrices: list[Matrix], attention: AttentionShape | None) -> ModelBlock:
    """Say how TP cuts each matrix: a part's first ones widen its input, and its last narrows it."""
    for part in PARTS:
        places = [index for index, matrix in enumerate(matrices) if matrix.part == part]
        group = [matrices[index] for index in places]
        closed = len(group) > 1 and group[-1].outputs == group[0].inputs
        if not closed or (part == "attention" and not attention):
            group = [m if m.routed else replace(m, part="other") for m in group]
        else:
            group = [replace(m, split="outputs") for m in group[:-1]] + [
                replace(group[-1], split="inputs")
            ]
            if part == "attention" and attention:
                group, attention = _with_true_cache(group, attention)
        for index, matrix in zip(places, group, strict=True):
            matrices[index] = matrix
    return ModelBlock(tuple(matrices), attention=attention)


def _with_true_cache(
    group: list[Matrix], attention: AttentionShape
) -> tuple[list[Matrix], AttentionShape]:
    """Find what attention would cache: fewer key heads than it saw, or a latent."""
    hidden, rank = group[0].inputs, group[-2].inputs
    query = attention.heads * attention.key_width
    if rank == hidden:
        # Keys may have been repeated for each query head before attention saw them.
        made = sum(matrix.outputs for matrix in group[:-1]) - query
        key_heads, spare = divmod(made, attention.key_width + attention.value_width)
        if not spare and key_heads > 0 and attention.key_heads % key_heads == 0:
            attention = replace(attention, key_heads=key_heads)
        return group, attention
    group = [
        replace(m, split=None) if m.source == group[0].source and m.outputs != query else m
        for m in group
    ]
    widths = [m.outputs for m in group if m.split is None and m.outputs >= rank]
    return group, replace(attention, latent=min(widths, default=None))


def _notes(model: Architecture) -> tuple[str, ...]:
    notes = [
        "From a run, only shapes are taken: it is modelled in 16-bit mixed precision, with causal "
        "flash attention, no window and no dropout, and one kernel for an activation function."
    ]
    if unknown := [matrix.modules[0] for matrix in model.matrices if matrix.part == "other"]:
        notes.append(
            f"{len(unknown)} matrices, such as {unknown[0]}, are in no attention or MLP that is "
            "known by name. Only their inputs are counted as activations, which may be too few."
        )
    if not any(block.attention for block in model.blocks):
        notes.append("The run shows no attention, so each row counts as a sequence of one token.")
    return tuple(notes)
