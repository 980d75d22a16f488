"""The arithmetic of each layout: codes and scales in, a weight's values out.

Each decoder takes the folder's settings and the weight's tensors. It checks their shapes against
each other, and raises InputError rather than guess.
"""

import json
import math
from collections.abc import Collection

import torch
from torch import Tensor

from numscope.errors import InputError
from numscope.exchange.quantized.config import DEQUANTIZE, Quantization

MX_BLOCK, NVFP4_BLOCK = 32, 16
# DeepSeek's tile, which is assumed where no config.json names one.
USUAL_TILE = 128
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1 = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)])
# The nibble of an AWQ word that holds each of its eight output features.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def scaled(
    config: Quantization, codes: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    """Decode FP8 or int8 codes, with a scale for each tensor, channel, group or tile."""
    _require_zero_points(config, zero)
    _require(zero is None or zero.shape == scale.shape, codes=codes, scale=scale, zero=zero)
    _require(codes.is_floating_point() or scale.itemsize > 1, codes=codes, scale=scale)
    tiles = config.tiles | {(1, MX_BLOCK)} if scale.dtype in _EXPONENTS else config.tiles
    values = codes.float()
    if zero is not None:
        values -= _spread(zero.float(), codes.shape, tiles)
    factors = _spread(_scale_values(scale), codes.shape, tiles)
    return values.div_(factors) if config.divides else values.mul_(factors)


def mxfp4(config: Quantization, codes: Tensor, scale: Tensor) -> Tensor:
    """Decode two E2M1 values a byte, with a power of two for each 32, exactly into bfloat16."""
    _require(scale.dtype in _EXPONENTS, codes=codes, scale=scale)
    return _fp4(codes, _scale_values(scale), MX_BLOCK, torch.bfloat16)


def mxfp4_blocks(config: Quantization, codes: Tensor, scale: Tensor) -> Tensor:
    """Decode gpt-oss's MXFP4, whose last dimension is the 16 bytes of one block."""
    _require(codes.dim() > 2 and codes.shape == (*scale.shape, 16), codes=codes, scale=scale)
    return mxfp4(config, codes.flatten(-2), scale)


def mxfp4_blocks_by_input(config: Quantization, codes: Tensor, scale: Tensor) -> Tensor:
    """Decode to input × output features, which is how transformers keeps gpt-oss's experts."""
    return mxfp4_blocks(config, codes, scale).mT


def nvfp4_modelopt(config: Quantization, codes: Tensor, scale: Tensor, outer: Tensor) -> Tensor:
    """Decode E2M1 values, an E4M3 scale for each 16, and a second scale that multiplies those."""
    _require(scale.dtype == torch.float8_e4m3fn, codes=codes, scale=scale)
    factors = scale.float() * _per_matrix(outer, scale)
    # Llama 4's and gpt-oss's stacked experts are input × output, and packed along the input.
    if codes.dim() == 3 and codes.shape[-1] == scale.shape[-1]:
        return _fp4(codes.mT, factors.mT, NVFP4_BLOCK, torch.float32).mT
    return _fp4(codes, factors, NVFP4_BLOCK, torch.float32)


def nvfp4_compressed(config: Quantization, codes: Tensor, scale: Tensor, outer: Tensor) -> Tensor:
    """Decode compressed-tensors' NVFP4, whose second scale divides."""
    _require(scale.dtype == torch.float8_e4m3fn, codes=codes, scale=scale)
    return _fp4(codes, scale.float() / _per_matrix(outer, scale), NVFP4_BLOCK, torch.float32)


def packed_integers(
    config: Quantization,
    codes: Tensor,
    scale: Tensor,
    shape: Tensor,
    zero: Tensor | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """Decode compressed-tensors' `pack-quantized`: integers plus half their range, in int32s."""
    _require_zero_points(config, zero)
    size = torch.Size(shape.tolist())
    _require(size[:-1] == codes.shape[:-1] and scale.itemsize > 1, codes=codes, scale=scale)
    # The library has packed the widths that do not divide 32 in more than one way.
    widths = config.bits or range(1, 9)
    fitting = [bits for bits in widths if math.ceil(size[-1] * bits / 32) == codes.shape[-1]]
    if fitting not in ([2], [4], [8]):
        raise InputError(f"its packed integers are not plainly of 2, 4 or 8 bits. {DEQUANTIZE}")
    [bits] = fitting

    def spread(grid: Tensor) -> Tensor:
        # An index of -1 stands for columns that were not reordered.
        if groups is None or bool((groups == -1).any()):
            return _spread(grid, size, config.tiles)
        _require(groups.shape == size[-1:] and grid.shape[:-1] == size[:-1], groups=groups)
        return grid.index_select(-1, groups)

    values = _unpack(codes, bits)[..., : size[-1]].float() - 2 ** (bits - 1)
    if zero is not None:
        if zero.dtype == torch.int32:
            zero = _unpack(zero.mT, bits).mT[..., : size[-2], :].float() - 2 ** (bits - 1)
        _require(zero.shape == scale.shape, scale=scale, zero=zero)
        values -= spread(zero.float())
    return values.mul_(spread(scale.float()))


def gptq(
    config: Quantization, codes: Tensor, scale: Tensor, zero: Tensor, groups: Tensor | None = None
) -> Tensor:
    """Decode integers packed along the input features, with a scale and a zero for each group."""
    bits = 32 * zero.shape[-1] // scale.shape[-1]
    fits = codes.dim() == zero.dim() == 2 and codes.shape[1] == scale.shape[-1]
    _require(fits and bits in (2, 3, 4, 8), codes=codes, scale=scale, zero=zero)
    _require(zero.dtype == torch.int32, zero=zero)
    if "gptq_v2" in config.formats:
        zeros = _unpack(zero, bits)
    elif bits == 3:
        zeros = (_unpack(zero, bits) + 1) & 7
    else:
        # The first format stores each zero point less one. Like GPTQModel, add to whole words, so
        # that a zero point of 0 gives back what it borrowed from its neighbour.
        zeros = _unpack(zero + sum(1 << shift for shift in range(0, 32, bits)), bits)
    return _by_group(config, _unpack(codes.T, bits), scale, zeros, groups)


def awq(config: Quantization, codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Decode AWQ's GEMM format: 4-bit integers along the output features, evens before odds."""
    fits = codes.dim() == zero.dim() == 2 and 8 * codes.shape[1] == scale.shape[-1]
    _require(fits and zero.dtype == torch.int32, codes=codes, scale=scale, zero=zero)
    values, zeros = (
        _unpack(words, 4).unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2)
        for words in (codes, zero)
    )
    return _by_group(config, values.T, scale, zeros, None)


def bitsandbytes_4bit(
    config: Quantization,
    codes: Tensor,
    scale: Tensor,
    table: Tensor,
    state: Tensor,
    outer: Tensor | None = None,
    outer_table: Tensor | None = None,
) -> Tensor:
    """Decode NF4 or FP4: indices into `table`, high nibble first, in blocks of the flat weight."""
    about = json.loads(state.numpy().tobytes())
    count, block = math.prod(about["shape"]), about["blocksize"]
    # `quant_storage` can store the bytes as any dtype.
    data = codes.reshape(-1).view(torch.uint8)
    fits = len(data) == math.ceil(count / 2) and scale.shape == (math.ceil(count / block),)
    _require(fits, codes=codes, scale=scale)
    if "nested_blocksize" in about:
        if outer is None or outer_table is None:
            raise InputError("its scales are quantized too, and their own scales are missing")
        factors = outer.float()[torch.arange(len(scale)) // about["nested_blocksize"]]
        scale = outer_table.float()[scale.int()] * factors + about["nested_offset"]
    indices = _unpack(data, 4).view(-1, 2).flip(1).flatten()[:count]
    factors = scale.float().repeat_interleave(min(block, count))[:count]
    return table.float()[indices.int()].mul_(factors).view(about["shape"])


def bitsandbytes_int8(
    config: Quantization, codes: Tensor, scale: Tensor, order: Tensor | None = None
) -> Tensor:
    """Decode LLM.int8(), where `scale` is each row's largest magnitude."""
    if order is not None and order.item() != 0:
        raise InputError(f"bitsandbytes reordered its values for one kind of GPU. {DEQUANTIZE}")
    _require(codes.dim() == 2 and scale.shape == codes.shape[:1], codes=codes, scale=scale)
    return codes.float().mul_(scale.float()[:, None]).div_(127)


def _by_group(
    config: Quantization, codes: Tensor, scale: Tensor, zeros: Tensor, groups: Tensor | None
) -> Tensor:
    """Scale output × input `codes` by `scale` and `zeros`, which are groups × output."""
    _require(zeros.shape == scale.shape, scale=scale, zero=zeros)
    if groups is None:
        zeros, scale = (_spread(x.T.float(), codes.shape, config.tiles) for x in (zeros, scale))
    else:
        _require(groups.shape == codes.shape[1:], codes=codes, groups=groups)
        zeros, scale = (x.T.float().index_select(1, groups) for x in (zeros, scale))
    return codes.float().sub_(zeros).mul_(scale)


def _fp4(codes: Tensor, factors: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    *rows, width = codes.shape
    fits = 2 * width % block == 0 and factors.shape == (*rows, 2 * width // block)
    _require(fits, codes=codes, scale=factors)
    values = torch.empty(*rows, 2 * width, dtype=dtype)
    # A matrix at a time, as a stack of experts takes gigabytes.
    matrices = (x.reshape(-1, *x.shape[-2:]) for x in (values, codes.view(torch.uint8), factors))
    for target, packed, factor in zip(*matrices, strict=True):
        blocks = _E2M1[_unpack(packed, 4).int()].unflatten(-1, (-1, block))
        target.copy_(blocks.mul_(factor[..., None]).flatten(-2))
    return values


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Split words into unsigned fields along the last dimension, lowest first, as uint8."""
    data = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if 8 % bits:
        # `bits` bytes hold eight fields.
        runs = data.unflatten(-1, (-1, bits)).int()
        data = (runs << torch.arange(0, 8 * bits, 8)).sum(-1)
    shifts = torch.arange(0, math.lcm(8, bits), bits, dtype=data.dtype)
    return ((data[..., None] >> shifts) & (2**bits - 1)).to(torch.uint8).flatten(-2)


def _scale_values(scale: Tensor) -> Tensor:
    """Return scales as float32. Bytes are E8M0 exponents."""
    if scale.dtype == torch.uint8:
        return scale.view(torch.float8_e8m0fnu).float()
    _require(scale.is_floating_point(), scale=scale)
    return scale.float()


def _per_matrix(outer: Tensor, scale: Tensor) -> Tensor:
    fits = outer.numel() == 1 or (scale.dim() == 3 and outer.numel() == len(scale))
    _require(fits, scale=scale, second_scale=outer)
    return outer.float().reshape(-1, *[1] * (scale.dim() - 1))


def _spread(grid: Tensor, shape: torch.Size, tiles: Collection[tuple[int, int]]) -> Tensor:
    """Repeat a grid of scales so that it broadcasts against a weight of `shape`."""
    given = list(grid.shape)
    if grid.numel() == 1:
        return grid.reshape(())
    if grid.dim() == 4 and len(shape) == 2 and given[1::2] == [1, 1]:
        # ModelOpt keeps the dimensions within a tile.
        grid = grid[:, 0, :, 0]
    elif grid.dim() == 1 and len(grid) == shape[0]:
        grid = grid.reshape(-1, *[1] * (len(shape) - 1))
    elif grid.dim() == 2 and len(shape) == 3:
        # A stack's scales for each channel do not say along which side they run.
        if given[1] == 1 or given[1] == shape[1] != shape[2]:
            grid = grid[:, :, None]
        elif given[1] == shape[2] != shape[1]:
            grid = grid[:, None, :]
    stacked = all(n in (1, m) for n, m in zip(grid.shape[:-2], shape, strict=False))
    tile = _tile(grid.shape[-2:], shape, tiles) if grid.dim() == len(shape) and stacked else None
    if tile is None:
        named = " or ".join(f"{rows} × {columns}" for rows, columns in sorted(tiles))
        raise InputError(
            f"its scales of shape {given} do not plainly tile its shape {list(shape)}"
            + (
                f" in the blocks of {named} that its settings name"
                if tiles
                else ". Import it beside the config.json that names its block size"
            )
        )
    for dim, block in zip((-2, -1), tile, strict=True):
        if grid.shape[dim] not in (1, shape[dim]):
            grid = grid.index_select(dim, torch.arange(shape[dim]) // block)
    return grid


def _tile(
    counts: torch.Size, shape: torch.Size, named: Collection[tuple[int, int]]
) -> tuple[int, ...] | None:
    """Return the rows and columns that share a scale, or None if that is not certain."""
    sides = list(zip(shape[-2:], counts, strict=True))
    if all(count in (1, length) for length, count in sides):
        return tuple(length // count for length, count in sides)
    usual = [(USUAL_TILE, USUAL_TILE), (1, USUAL_TILE)] if len(shape) == 2 else []
    fitting = {
        tuple(min(block, length) for block, (length, _) in zip(tile, sides, strict=True))
        for tile in named or usual
        if all(math.ceil(n / block) == count for block, (n, count) in zip(tile, sides, strict=True))
    }
    if fitting or named:
        return fitting.pop() if len(fitting) == 1 else None
    # No other power of two gives the same count of blocks as one that divides the side evenly.
    if all(c in (1, n) or (c and n % c == 0 and (n // c).bit_count() == 1) for n, c in sides):
        return tuple(length // count for length, count in sides)
    return None


def _require_zero_points(config: Quantization, zero: Tensor | None) -> None:
    if config.asymmetric and zero is None:
        raise InputError("config.json calls it asymmetric, but its zero points are missing")


def _require(fits: bool, **tensors: Tensor | None) -> None:
    if not fits:
        found = ", ".join(
            f"{name.replace('_', ' ')} of {str(x.dtype).removeprefix('torch.')} {list(x.shape)}"
            for name, x in tensors.items()
            if x is not None
        )
        raise InputError(f"numscope knows no quantized layout with {found}. {DEQUANTIZE}")
