"""What the JSON files beside a checkpoint say of how it was quantized."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numscope.errors import InputError

DEQUANTIZE = "Dequantize the model with its own library, and import that"

# Each `quant_method` that can be decoded, and the formats of it that can. None stands for any.
_FORMATS: dict[str, tuple[str, ...] | None] = {
    "fp8": None,
    "mxfp8": None,
    "mxfp4": None,
    "fbgemm_fp8": None,
    "modelopt": None,
    "bitsandbytes": None,
    "gptq": ("gptq", "gptq_v2"),
    "awq": ("gemm",),
    "compressed-tensors": (
        *("dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized"),
        *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
    ),
}
# Files from before config.json had `quantization_config`, and the method that each implies.
_OWN_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


@dataclass(frozen=True)
class Quantization:
    # Its `quant_method`; empty if the folder names none.
    method: str = ""
    formats: frozenset[str] = frozenset()
    # The rows and columns that share a scale. A model can have several.
    tiles: frozenset[tuple[int, int]] = frozenset()
    bits: frozenset[int] = frozenset()
    # Whether every weight has zero points.
    asymmetric: bool = False
    # GPTQModel's FP8 divides by `weight_scale_inv`, which all others multiply by.
    divides: bool = False


def read_json(path: Path) -> Mapping[str, Any]:
    """Read a JSON object. A missing file gives an empty one."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"the {path.name} beside it, which says how to read its weights, cannot be read "
            f"({error}). Repair or remove that file"
        ) from None
    return content if isinstance(content, dict) else {}


def read_quantization(folder: Path) -> Quantization:
    """Read a folder's settings, and refuse a method or format that cannot be decoded."""
    method, settings = _find_settings(folder)
    if not method:
        return Quantization()
    if method not in _FORMATS:
        raise InputError(
            f"it is quantized with {method[:80]!r}, which numscope cannot decode. {DEQUANTIZE}"
        )
    try:
        found = _parse(method, settings)
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"its quantization settings for {method} are malformed: {error}") from None
    known = _FORMATS[method]
    if known and (others := sorted(found.formats - set(known))):
        raise InputError(
            f"it is in the format {others[0][:80]!r} of {method}, which numscope cannot decode. "
            f"{DEQUANTIZE}"
        )
    return found


def _find_settings(folder: Path) -> tuple[str, Mapping[str, Any]]:
    config = read_json(folder / "config.json")
    for holder in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            settings = holder.get(key) if isinstance(holder, dict) else None
            if isinstance(settings, dict) and settings:
                return _method(settings, "mlx" if "quantization" in config else ""), settings
    for name, method in _OWN_FILES.items():
        if settings := read_json(folder / name):
            return _method(settings, method), settings
    return "", {}


def _method(settings: Mapping[str, Any], implied: str) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in settings:
        implied = "modelopt"
    return str(settings.get("quant_method") or implied or "an unnamed method").lower()


def _parse(method: str, settings: Mapping[str, Any]) -> Quantization:
    groups = [g for g in (settings.get("config_groups") or {}).values() if isinstance(g, dict)]
    weights = [group["weights"] for group in groups if group.get("weights")]
    tiles = [settings.get("weight_block_size"), *(w.get("block_structure") for w in weights)]
    sizes = [holder.get("group_size") for holder in (settings, *weights)]
    tiles += [(1, size) for size in (*sizes, settings.get("q_group_size")) if size and size > 0]
    if any(len(tile) != 2 or min(tile) < 1 for tile in tiles if tile):
        raise ValueError("a block's size is not two positive numbers")
    formats = [holder.get("format") for holder in (settings, *groups)]
    formats += [settings.get("checkpoint_format")]
    formats += [(settings.get("sparsity_config") or {}).get("format")]
    if settings.get("is_marlin_format"):
        formats.append("marlin")
    if method == "awq":
        formats += [settings.get("version"), "llm-awq" * (settings.get("backend") == "llm-awq")]
    return Quantization(
        method,
        formats=frozenset(str(name).lower() for name in formats if name),
        tiles=frozenset((int(tile[0]), int(tile[1])) for tile in tiles if tile),
        bits=frozenset(int(w["num_bits"]) for w in weights if "num_bits" in w),
        asymmetric=bool(weights) and all(w.get("symmetric") is False for w in weights),
        divides=settings.get("weight_scale_semantics") == "inverse",
    )
