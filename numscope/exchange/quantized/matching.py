"""Finds a checkpoint's quantized weights, and the tensors of each, by their names and dtypes."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from numscope.exchange.quantized import decoding
from numscope.exchange.quantized.config import DEQUANTIZE, Quantization
from numscope.exchange.readers.tensor_files import Header

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_FP4 = (torch.uint8, torch.float4_e2m1fn_x2)


@dataclass(frozen=True)
class WeightLayout:
    """One way to store a weight. In a name, `*` stands for the weight's own, such as `weight`."""

    name: str
    decode: Callable[..., torch.Tensor]
    # The dtypes that its codes can have; any, if empty.
    dtypes: tuple[torch.dtype, ...]
    # The name of each argument of `decode`. A `?` follows one that can be absent.
    parts: Mapping[str, str]
    # Where names alone are ambiguous, the `quant_method` that the folder must name.
    method: str | None = None
    # Whether the library turns a Conv1D's weight to output × input features.
    turns_conv1d: bool = False


def _scaled_by(scale: str, **others: str) -> dict[str, str]:
    return {"codes": "*", "scale": scale, **others}


_ZERO = "*_zero_point?"
_PACKED = {"codes": "*_packed", "scale": "*_scale"}
_GROUPED = {"codes": "qweight", "scale": "scales", "zero": "qzeros"}
_NESTED = {
    "table": "*.quant_map",
    "outer": "*.nested_absmax?",
    "outer_table": "*.nested_quant_map?",
}
_INT8_FP4 = (torch.int8, torch.float4_e2m1fn_x2)

LAYOUTS = (
    WeightLayout("FP8", decoding.scaled, _FP8, _scaled_by("*_scale_inv")),
    WeightLayout("FP8", decoding.scaled, _FP8, _scaled_by("*_scale", zero=_ZERO)),
    WeightLayout("FP8", decoding.scaled, _FP8, _scaled_by("*_weight_scale")),
    WeightLayout("FP8", decoding.scaled, _FP8, _scaled_by("qscale_weight")),
    WeightLayout("FP8", decoding.scaled, _FP8, _scaled_by("scale"), "fp8"),
    WeightLayout("int8", decoding.scaled, (torch.int8,), _scaled_by("*_scale", zero=_ZERO)),
    WeightLayout("MXFP4", decoding.mxfp4, _INT8_FP4, _scaled_by("*_scale_inv"), "fp8"),
    WeightLayout("MXFP4", decoding.mxfp4, _INT8_FP4, _scaled_by("scale"), "fp8"),
    WeightLayout("MXFP4", decoding.mxfp4, _FP4, _scaled_by("*_scale")),
    WeightLayout("MXFP4", decoding.mxfp4, _FP4, _PACKED),
    WeightLayout("MXFP4", decoding.mxfp4_blocks, _FP4, {"codes": "*.blocks", "scale": "*.scales"}),
    WeightLayout(
        "MXFP4", decoding.mxfp4_blocks_by_input, _FP4, {"codes": "*_blocks", "scale": "*_scales"}
    ),
    WeightLayout("NVFP4", decoding.nvfp4_modelopt, _FP4, _scaled_by("*_scale", outer="*_scale_2")),
    WeightLayout(
        "NVFP4",
        decoding.nvfp4_modelopt,
        _FP4,
        _scaled_by("*_weight_scale", outer="*_weight_scale_2"),
    ),
    WeightLayout("NVFP4", decoding.nvfp4_compressed, _FP4, _PACKED | {"outer": "*_global_scale"}),
    WeightLayout(
        "packed integers",
        decoding.packed_integers,
        (torch.int32,),
        _PACKED | {"shape": "*_shape", "zero": _ZERO, "groups": "*_g_idx?"},
    ),
    WeightLayout(
        "GPTQ", decoding.gptq, (torch.int32,), _GROUPED | {"groups": "g_idx?"}, "gptq", True
    ),
    WeightLayout("AWQ", decoding.awq, (torch.int32,), _GROUPED, "awq", True),
    *(
        WeightLayout(
            f"bitsandbytes {kind.upper()}",
            decoding.bitsandbytes_4bit,
            (),
            _scaled_by("*.absmax", state=f"*.quant_state.bitsandbytes__{kind}", **_NESTED),
            turns_conv1d=True,
        )
        for kind in ("nf4", "fp4")
    ),
    WeightLayout(
        "bitsandbytes int8",
        decoding.bitsandbytes_int8,
        (torch.int8,),
        _scaled_by("SCB", order="weight_format?"),
        turns_conv1d=True,
    ),
)

# Names that identify another library's layout, for the message that refuses it.
_OTHER_LIBRARIES = {
    "codebooks": "AQLM",
    "W_q": "HQQ",
    "weight._data": "Quanto",
    "_weight_qdata": "torchao",
    "q_weight": "ExLlamaV2",
    "trellis": "ExLlamaV3",
    "biases": "MLX",
    "weight_scales": "EETQ",
    "compressed": "compressed-tensors' sparse bitmask",
    "scale_packed": "Marlin",
    "B": "Marlin",
}
_WEIGHT = re.compile(r"weight$|_proj$|^w\d$|^kernel$")
# The part of a key that names a stored weight or a part of one, with that weight's own name.
_DOTTED = re.compile(r"(?:.*\.)?(\w*weight\.(?:blocks|scales|absmax|nested_\w+|quant_.+|_\w+))")
_PART = re.compile(
    r"(\w*weight|\w+_proj|w\d)(?:\..+|_(?:weight_)?(?:scale(?:s|_inv|_2)?|global_scale|zero_point"
    r"|g_idx|packed|blocks))"
)
_MODULE_PARTS = {"qweight", "qzeros", "g_idx", "SCB", "qscale_weight"}
# Beside a weight's codes, a tensor so named changes what they mean.
_QUANTIZER_NAMES = re.compile(
    r"^_?weight[_.]|scale|zero|offset|quant|idx|code|^(shape|bitmask|meta|s|su|sv|suh|svh|q_\w+)$"
)
_ACTIVATION_SCALE = re.compile(
    r"(\w+_)?(input|output|activation)_(global_)?(scale(_ub)?|zero_point)|pre_quant_scale"
    r"|([qkv]|kv|prob)_(scale|zero_point)|qscale_act"
)
_WHOLE_FOLDER = "Import the whole folder, with every shard and its config.json"


@dataclass(frozen=True)
class QuantizedWeight:
    # What the unquantized model calls it.
    name: str
    layout: WeightLayout
    # The key of each argument of the layout's `decode`.
    parts: Mapping[str, str]


@dataclass
class Matches:
    """Every key that is not a plain tensor of the model is in one of these."""

    weights: list[QuantizedWeight] = field(default_factory=list)
    # The reason for each.
    refused: dict[str, str] = field(default_factory=dict)
    # Scales that no stored weight needs: those of activations, and of weights not yet rounded.
    unused_scales: list[str] = field(default_factory=list)


def match_weights(
    headers: Mapping[str, Header], missing: Collection[str], config: Quantization
) -> Matches:
    """Find the quantized weights. `missing` are keys that the index lists in files not read."""
    modules: dict[str, dict[str, Header | None]] = defaultdict(dict)
    for key in (*headers, *missing):
        dotted = _DOTTED.fullmatch(key)
        leaf = dotted[1] if dotted else key.rpartition(".")[2]
        modules[key.removesuffix(leaf)][leaf] = headers.get(key)
    found = Matches()
    activation_scales = []
    for prefix, module in modules.items():
        for leaf in list(filter(_ACTIVATION_SCALE.fullmatch, module)):
            activation_scales.append(prefix + leaf)
            del module[leaf]
        for weight, tensors in _stored_weights(module, bool(config.method)):
            _match(prefix, weight, tensors, config, found)
    # In a plain model, these names are parameters like any other.
    if config.method or found.weights or found.refused:
        found.unused_scales += activation_scales
    return found


def _stored_weights(
    module: Mapping[str, Header | None], is_quantized: bool
) -> Iterator[tuple[str, dict[str, Header | None]]]:
    """Yield each weight of a module that looks quantized, and the tensors that store it."""
    scales = [leaf for leaf in module if _QUANTIZER_NAMES.search(leaf)]
    has_codes = any(map(_are_codes, module.values()))
    # A plain model can have a `W_q` or `codebooks` too.
    signs = module.keys() & _MODULE_PARTS.union(_OTHER_LIBRARIES if has_codes else ())
    weights = {"weight"} if signs else set()
    for leaf, header in module.items():
        if leaf in signs:
            continue
        if is_quantized and leaf in ("scale", "scales") and header and header.dims == 2:
            weights.add("weight")
        elif part := _PART.fullmatch(leaf):
            # ModelOpt calls the scale of stacked experts `down_proj_weight_scale`.
            stack = part[1].removesuffix("_weight")
            weights.add(stack if stack in module and part[1] not in module else part[1])
        elif header and _are_codes(header):
            named = _WEIGHT.search(leaf) or (is_quantized and header.dtype in _FP8)
            if named or any(scale.startswith(f"{leaf}_") for scale in scales):
                weights.add(leaf)
    bytes_ = [leaf for leaf, h in module.items() if h and _are_codes(h) and h.dtype.itemsize == 1]
    if not weights and bytes_ and any("scale" in leaf for leaf in scales):
        # Codes beside a scale, under names of their writer's own.
        yield bytes_[0], {leaf: module[leaf] for leaf in sorted({*bytes_, *scales})}
    for weight in sorted(weights):
        own = {leaf for leaf in module if re.match(rf"{re.escape(weight)}($|[_.])", leaf)}
        if weight == "weight":
            others = tuple(weights - {weight})
            own |= {leaf for leaf in (*scales, *signs) if not leaf.startswith(others)}
        yield weight, {leaf: module[leaf] for leaf in sorted(own) if not leaf.endswith("bias")}


def _are_codes(header: Header | None) -> bool:
    if header is None or header.dims < 2 or header.dtype == torch.bool or header.dtype.is_complex:
        return False
    return header.dtype.itemsize == 1 or not header.dtype.is_floating_point


def _match(
    prefix: str,
    weight: str,
    tensors: Mapping[str, Header | None],
    config: Quantization,
    found: Matches,
) -> None:
    layouts = [(layout, parts) for layout in LAYOUTS if (parts := _parts(layout, weight, tensors))]
    for layout, parts in layouts:
        if layout.method in (None, config.method) and all(tensors.values()):
            keys = {argument: prefix + leaf for argument, leaf in parts.items()}
            found.weights.append(QuantizedWeight(prefix + weight, layout, keys))
            return
    header = tensors.get(weight)
    is_wide = header and header.dtype.is_floating_point and header.dtype.itemsize > 1
    if header and is_wide and not any("." in leaf for leaf in tensors):
        if config.method == "compressed-tensors":
            # It saves a model that is calibrated but not compressed with its original weights.
            found.unused_scales += [prefix + leaf for leaf in tensors if leaf != weight]
            return
        if header.dims < 2 or not (
            config.method or any(map(_proves_quantization, tensors.items()))
        ):
            return
    elif not header and not config.method and not any(map(_proves_quantization, tensors.items())):
        return
    reason = _why_refused(weight, tensors, [layout for layout, _ in layouts])
    found.refused |= {prefix + leaf: reason for leaf in tensors}


def _proves_quantization(tensor: tuple[str, Header | None]) -> bool:
    """Tell whether only a quantized model has this tensor. Any may have an `out_proj_scale`."""
    leaf, header = tensor
    named = leaf.startswith("weight") or leaf in _MODULE_PARTS or "_inv" in leaf
    return named or _are_codes(header)


def _parts(
    layout: WeightLayout, weight: str, tensors: Mapping[str, Header | None]
) -> dict[str, str]:
    """Return the tensor for each argument, or nothing unless the layout uses exactly these."""
    parts = {}
    for argument, pattern in layout.parts.items():
        leaf = pattern.replace("*", weight).removesuffix("?")
        if leaf in tensors:
            parts[argument] = leaf
        elif not pattern.endswith("?"):
            return {}
    codes = tensors[parts["codes"]]
    if codes and (codes.dims < 2 or (layout.dtypes and codes.dtype not in layout.dtypes)):
        return {}
    return parts if len(parts) == len(tensors) else {}


def _why_refused(
    weight: str, tensors: Mapping[str, Header | None], layouts: list[WeightLayout]
) -> str:
    present = {leaf: header for leaf, header in tensors.items() if header}
    stored = ", ".join(
        f"{leaf[:60]} ({str(header.dtype).removeprefix('torch.')})"
        for leaf, header in list(present.items())[:8]
    )
    if absent := [leaf for leaf in tensors if leaf not in present]:
        return f"its {absent[0]} is in a shard that was not read. {_WHOLE_FOLDER}"
    if library := next(filter(None, map(_OTHER_LIBRARIES.get, tensors)), None):
        return f"numscope cannot decode the layout of {library}: {stored}. {DEQUANTIZE}"
    if layouts:
        methods = " or ".join(sorted({str(layout.method) for layout in layouts}))
        return (
            f"{stored} can be decoded only beside a config.json whose quant_method is {methods}. "
            f"{_WHOLE_FOLDER}"
        )
    if list(tensors) == [weight]:
        return (
            f"{stored} has no scale, so its values are only codes. {_WHOLE_FOLDER}. If it needs "
            "no scale, convert it to bfloat16"
        )
    if weight not in tensors and not any(
        _are_codes(h) and "scale" not in leaf for leaf, h in present.items()
    ):
        return f"the weight that belongs to {stored} is missing. {_WHOLE_FOLDER}"
    return f"numscope knows no quantized layout of {stored}. {DEQUANTIZE}"
