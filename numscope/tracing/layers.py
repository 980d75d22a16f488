"""The model's modules: their names, their places, and what the settings ask of each."""

import functools
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from string import digits
from typing import Any

import torch
from torch import distributed, nn

from numscope.config.settings import Section, Settings
from numscope.config.values import Numbers
from numscope.errors import InputError, did_you_mean
from numscope.formats import Scheme
from numscope.formats.operand_casts import HashedOnce
from numscope.formats.roles import RoleKind, role_named
from numscope.schema.globs import Globs
from numscope.schema.naming import ModulePlace, describe
from numscope.tracing import torch_private
from numscope.tracing.adapters import Adapter, AttentionAdapter, LinearAdapter, find_adapter
from numscope.tracing.sharding import note_owner

# These keep the model in `.module`.
_WRAPPER_CLASSES = {
    "DistributedDataParallel",
    "DataParallel",
    "DeepSpeedEngine",
    "Float16Module",
    "_BaseDataParallel",
}
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_NO_PRODUCT = (nn.Embedding, nn.EmbeddingBag, torch_private.Convolution, nn.LayerNorm)
_SIZES = ("pipeline_model_parallel_size", "expert_model_parallel_size")


@dataclass(frozen=True)
class Policy:
    """What the settings ask capture to record of one layer."""

    roles: frozenset[str] | None
    schemes: tuple[Scheme, ...]
    raw: bool
    steps: Numbers | None


class Policies:
    """Finds each layer's policy from its name."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._sections = settings, Globs(settings.layers or ())
        self._raw = Globs(() if isinstance(settings.raw, bool) else settings.raw)
        # Layers share these, as each is hashed on first use.
        self._schemes: dict[str | None, tuple[Scheme, ...]] = {}

    def of(self, name: str) -> Policy:
        settings, pattern = self._settings, self._sections.first(name)
        section = Section() if pattern is None else (settings.layers or {})[pattern]
        roles = settings.roles if section.roles is None else section.roles
        schemes = settings.recipes if section.recipes is None else section.recipes
        raw = settings.raw is True or self._raw.matches(name)
        return Policy(
            roles=None if roles is None else frozenset(roles),
            schemes=self._schemes.setdefault(pattern, HashedOnce(schemes)),
            raw=raw if section.raw is None else section.raw,
            steps=section.steps,
        )


@dataclass(eq=False)
class Layer:
    module: nn.Module
    name: str
    chunk: int
    parent: "Layer | None"
    place: ModulePlace
    policy: Policy
    adapter: Adapter | None = None
    # Whether its products and parameters are recorded; whether its own input and output are.
    selected: bool = True
    boundaries: bool = False
    # A torch function mode around compiled code would make it compile again.
    holds_compiled: bool = False
    children: list["Layer"] = field(default_factory=list)

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether the layer is one product with one weight, wherever that weight comes from."""
        kinds = {kind.__name__ for kind in type(self.module).__mro__}
        conv1d = "Conv1D" in kinds and hasattr(self.module, "nf")
        return (
            isinstance(self.module, nn.Linear) or conv1d or isinstance(self.adapter, LinearAdapter)
        )

    @property
    def hides_product(self) -> bool:
        """Whether the layer multiplies where no mode can see, so only its boundary is visible."""
        return isinstance(self.adapter, LinearAdapter) and not self.adapter.visible

    @property
    def is_te_op(self) -> bool:
        return isinstance(self.adapter, LinearAdapter) and self.adapter.op

    @property
    def is_attention_backend(self) -> bool:
        return self.parent is not None and isinstance(self.parent.adapter, AttentionAdapter)

    @property
    def has_matrix(self) -> bool:
        if self.is_linear or isinstance(self.module, _NO_PRODUCT):
            return self.is_linear or self.is_convolution
        is_packed = not self.children and any(map(is_codes, self.buffers.values()))
        return is_packed or any(map(is_matrix, self.parameters.values()))

    @property
    def is_convolution(self) -> bool:
        """Whether it is a GEMM on patches. A depthwise one sums over no channels, so is none."""
        module = self.module
        is_plain = isinstance(module, torch_private.Convolution) and not module.transposed
        return is_plain and not module.groups == module.in_channels != 1

    @functools.cached_property
    def is_parametrization(self) -> bool:
        """Whether its products only compute a weight, and are none of the model's GEMMs."""
        return "parametrizations" in self.name.split(".")

    @property
    def parameters(self) -> dict[str, Any]:
        return torch_private.own_parameters(self.module)

    @property
    def class_name(self) -> str:
        return type(self.module).__name__.removeprefix("FSDP")

    @property
    def buffers(self) -> dict[str, Any]:
        return torch_private.own_buffers(self.module)

    def is_selected_on(self, step: int) -> bool:
        return self.selected and (not self.policy.steps or step in self.policy.steps)

    def records_passes(self, step: int) -> bool:
        """Return whether any of its activations or their gradients are wanted on this step."""
        return self.is_selected_on(step) and has_pass_roles(self.policy.roles)

    def is_within(self, other: "Layer") -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))

    def nearest_callable(self) -> "Layer":
        """Return this layer, or the nearest one around it that is no list or dict of modules."""
        is_collection = isinstance(self.module, nn.ModuleList | nn.ModuleDict)
        return self.parent.nearest_callable() if is_collection and self.parent else self

    @functools.cached_property
    def first_expert(self) -> int:
        """The number of this rank's first expert, under Megatron's expert parallelism."""
        own = getattr(self.module, "local_expert_indices", None)
        return own[0] if own else self.parent.first_expert if self.parent else 0

    def full_name(self, parameter: str) -> str:
        """Name a parameter. An expert's is named by the expert's number in the whole model."""
        if getattr(self.adapter, "grouped", False) and parameter[-1].isdigit():
            stem = parameter.rstrip(digits)
            parameter = f"{stem}{int(parameter[len(stem) :]) + self.first_expert}"
        return f"{self.name}.{parameter}" if self.name else parameter


class Layers:
    """The layers of a model, as it was when this was built. Wrappers may be added later."""

    def __init__(self, chunks: Sequence[nn.Module], settings: Settings) -> None:
        self.chunks, self._settings, self.policies = chunks, settings, Policies(settings)
        self.by_module: dict[int, Layer] = {}
        self.roots: list[Layer] = []
        self._owners: dict[int, list[tuple[Layer, str]]] = {}
        self._parameters: list[torch.Tensor] = []
        # The dictionaries in which each module, wrappers included, keeps its children and weights.
        self._members = [
            (torch_private.own_children(module), torch_private.own_parameters(module))
            for chunk in chunks
            for module in chunk.modules()
        ]
        for index, chunk in enumerate(chunks):
            self._add_chunk(index, chunk)
        self._select()
        self.find_owners()
        self._structure = _list_structure(self._members)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.by_module.values())

    def rebuilt(self) -> "Layers":
        return Layers(self.chunks, self._settings)

    def is_stale(self) -> bool:
        """Return whether a module or a parameter has since been added, or a module replaced."""
        return _list_structure(self._members) != self._structure

    def owners(self, tensor: torch.Tensor) -> list[tuple[Layer, str]]:
        return self._owners.get(id(tensor), [])

    def common_ancestor(self, tensors: Iterable[torch.Tensor]) -> Layer | None:
        """Return the innermost module around all the parameters among these tensors."""
        owners = [found[0][0] for found in map(self.owners, tensors) if found]
        holder = owners[0] if owners else None
        for owner in owners:
            while holder and holder.parent and not owner.is_within(holder):
                holder = holder.parent
        return holder and holder.nearest_callable()

    def find_owners(self) -> None:
        """Index the parameters. FSDP swaps them in and out, so repeat this when one is missing."""
        for layer in self:
            for name, parameter in layer.parameters.items():
                if parameter is not None and (layer, name) not in self.owners(parameter):
                    self._owners.setdefault(id(parameter), []).append((layer, name))
                    note_owner(parameter, layer.module)
                    # Held, so that its id is not given to another tensor.
                    self._parameters.append(parameter)

    @property
    def is_part(self) -> bool:
        """Whether Megatron has put some of the model's layers or experts on other ranks."""
        return chunks_per_rank(root.module for root in self.roots) > 0

    @property
    def any_selected(self) -> bool:
        return any(layer.selected for layer in self if layer.name or not layer.children)

    def matching(self, patterns: Iterable[str]) -> dict[str, list[Layer]]:
        """Return for each pattern the layers that it matches."""
        globs = Globs(dict.fromkeys(patterns))
        found: dict[str, list[Layer]] = {pattern: [] for pattern in globs.patterns}
        for layer in self if found else ():
            for place in globs.matching(layer.name):
                found[globs.patterns[place]].append(layer)
        return found

    def check_matches(self, patterns: Sequence[tuple[str, str]]) -> None:
        """Refuse a pattern that matches no module of the whole model. Each comes after its key."""
        names, globs = [layer.name for layer in self], [pattern for _, pattern in patterns]
        if not (chunks := chunks_per_rank(root.module for root in self.roots)):
            unmatched = set(Globs(globs).unmatched(names))
        else:
            has_all = len(self.chunks) == chunks
            unmatched = unmatched_on_all_ranks(globs, names) if has_all else set()
        for key, pattern in patterns:
            if pattern in unmatched:
                raise InputError(_explain_no_match(key, pattern, names))

    def check_patterns(self) -> None:
        settings = self._settings
        patterns: dict[str, Iterable[str] | None] = {
            "include": settings.include,
            "exclude": settings.exclude,
            "layers": settings.layers,
            "raw": None if isinstance(settings.raw, bool) else settings.raw,
            "watch": None if isinstance(settings.watch, bool) else settings.watch,
        }
        self.check_matches([(key, each) for key, given in patterns.items() for each in given or ()])
        for pattern, matched in self.matching(settings.exclude).items():
            if matched and all(isinstance(layer.module, CONTAINERS) for layer in matched):
                raise InputError(
                    f"The exclude pattern {pattern!r} matches only containers, which have no "
                    f"records. For what they hold, use '{pattern}.*'."
                )
        if not (self.any_selected or self.is_part):
            raise InputError("include and exclude leave no module to capture. Widen them.")

    def _add_chunk(self, index: int, chunk: nn.Module) -> None:
        found = list(_walk(chunk, "", None, False, set(self.by_module)))
        offsets = self._settings.first_layer or ()
        taken = {layer.name for layer in self if layer.place.layer is not None}
        offset = offsets[index] if index < len(offsets) else None
        if offset is None and any(name in taken for _, name, _, _ in found):
            offset = 1 + max(layer.place.layer or 0 for layer in self)
        for module, name, parent_module, compiled in found:
            parent = self.by_module.get(id(parent_module))
            name = _global_name(module, name, parent, offset)
            policy = self.policies.of(name)
            layer = Layer(module, name, index, parent, describe(name), policy, find_adapter(module))
            self.by_module[id(module)] = layer
            (parent.children if parent else self.roots).append(layer)
            holder = layer if compiled else None
            while holder and not holder.holds_compiled:
                holder.holds_compiled, holder = True, holder.parent

    def _select(self) -> None:
        include, exclude = self._settings.include, Globs(self._settings.exclude)
        included = Globs(include or ())
        for layer in self:
            wanted = include is None or included.matches(layer.name)
            layer.selected = wanted and not exclude.matches(layer.name)
            layer.boundaries = layer.selected and include is not None and not layer.has_matrix


def _list_structure(members: list[tuple[dict[str, Any], dict[str, Any]]]) -> list[Any]:
    # FSDP swaps parameters on every pass, so only their number counts.
    return [(*children.values(), len(parameters)) for children, parameters in members]


def is_matrix(parameter: Any) -> bool:
    return parameter is not None and not nn.parameter.is_lazy(parameter) and parameter.dim() > 1


def is_codes(tensor: Any) -> bool:
    """Return whether the tensor looks like a quantized matrix: 8-bit values, or packed integers."""
    is_narrow = is_matrix(tensor) and (tensor.itemsize == 1 or tensor.dtype == torch.int32)
    return is_narrow and tensor.dtype != torch.bool


def has_pass_roles(roles: Iterable[str] | None) -> bool:
    """Return whether any role belongs to a forward or backward pass. None stands for all roles."""
    return roles is None or any(role_named(role).kind is not RoleKind.PARAMETER for role in roles)


def model_chunks(model: Any, caller: str) -> list[nn.Module]:
    chunks = list(model) if isinstance(model, list | tuple) else [model]
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise InputError(f"{caller} takes an nn.Module or a list of them, not {str(model)[:80]}.")
    return chunks


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def unwrapped_model(model: nn.Module) -> nn.Module:
    """Return the model inside any wrappers, such as DDP's, FSDP's and torch.compile's."""
    return model if (inner := _wrapped_by(model)) is None else unwrapped_model(inner)


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    children = dict(module.named_children())
    inner = torch_private.WRAPPER_ATTRIBUTES & children.keys()
    if not inner and _WRAPPER_CLASSES & {kind.__name__ for kind in type(module).__mro__}:
        inner = {"module"} & children.keys()
    return children[inner.pop()] if inner else None


def _walk(
    module: nn.Module, name: str, parent: nn.Module | None, compiled: bool, seen: set[int]
) -> Iterator[tuple[nn.Module, str, nn.Module | None, bool]]:
    """Yield each module once, unwrapped, with its name, its parent and whether it is compiled."""
    compiled = compiled or torch_private.is_compiled(module)
    if (inner := _wrapped_by(module)) is not None:
        yield from _walk(inner, name, parent, compiled, seen)
    elif id(module) not in seen:
        seen.add(id(module))
        yield module, name, parent, compiled
        # An op holds the parameters of its parts too.
        for key, child in (
            () if getattr(find_adapter(module), "op", False) else module.named_children()
        ):
            yield from _walk(child, f"{name}.{key}" if name else key, module, False, seen)


def _global_name(module: nn.Module, name: str, parent: Layer | None, offset: int | None) -> str:
    """Name a module by its layer's number in the whole model, which a pipeline stage may lack."""
    key = name.rpartition(".")[2]
    if parent is None:
        return name
    if parent.place.layer is None and describe(name).layer is not None:
        # Megatron's layers know their own number, from 1.
        number = getattr(module, "layer_number", None)
        key = str(number - 1 if type(number) is int else int(key) + (offset or 0))
    elif parent.name.endswith(".local_experts"):
        key = str(int(key) + parent.first_expert)
    return parent.full_name(key)


def _explain_no_match(key: str, pattern: str, names: list[str]) -> str:
    hint = did_you_mean(pattern, names)
    if any(fnmatchcase(name, f"*{pattern}*") for name in names):
        hint = f" Patterns match whole names: try '*{pattern}*'."
    examples = ", ".join(map(repr, itertools.islice((n for n in reversed(names) if n), 3)))
    return f"The {key} pattern {pattern!r} matches no module.{hint} Names look like: {examples}."


def chunks_per_rank(models: Iterable[nn.Module]) -> int:
    """Return how many chunks Megatron gives each rank, or 0 if a rank has every layer."""
    for config in (getattr(model, "config", None) for model in models):
        if any((getattr(config, size, 1) or 1) > 1 for size in _SIZES):
            return getattr(config, "virtual_pipeline_model_parallel_size", 1) or 1
    return 0


def unmatched_on_all_ranks(patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    """Return the patterns that match no name on any rank.

    No rank waits for another, so only the last one to ask is told.
    """
    if not (patterns and distributed.is_initialized()):
        return set()
    store, rank = torch_private.default_store(), distributed.get_rank()
    key = f"numscope/patterns/{zlib.crc32(ascii(patterns).encode())}"
    key += f"/{store.add(f'{key}/turn/{rank}', 1)}"
    own = set(Globs(patterns).unmatched(names))
    store.set(f"{key}/{rank}", bytes(pattern not in own for pattern in patterns))
    if store.add(key, 1) < (size := distributed.get_world_size()):
        return set()
    found = store.multi_get([f"{key}/{other}" for other in range(size)])
    return {pattern for pattern, *matched in zip(patterns, *found, strict=True) if not any(matched)}
