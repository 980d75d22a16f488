"""Copies a tensor's values on its device, as they are or packed by a recipe."""

import functools

import torch

from numscope.config.settings import Settings
from numscope.errors import InputError
from numscope.formats import Recipe, Scaling
from numscope.kernels import casts
from numscope.kernels.backend import as_matrix, pieces
from numscope.kernels.reference.backend import PIECE
from numscope.kernels.reference.rounding import round_to_grid
from numscope.kernels.reference.scaling import fake_quantize
from numscope.kernels.selection import backend_for
from numscope.schema.fingerprint import Encoding

_WORDS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
# These give each value back as its element times one factor.
_PACKABLE = (casts.FIXED, casts.TE, casts.MX, casts.NVFP4_TE, casts.DEEPSEEK)


def copy_bits(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.clone(memory_format=torch.contiguous_format)
    return copy.reshape(-1).view(_WORDS[tensor.itemsize])


def check_settings(settings: Settings) -> None:
    scheme = settings.raw_recipe
    wanted = settings.raw or any(section.raw for section in (settings.layers or {}).values())
    if not wanted and (scheme or settings.raw_steps or settings.raw_micro_batches):
        raise InputError("The raw_ settings need raw: set it to true, or to patterns of modules.")
    if scheme and not (
        (recipe := scheme.recipe)
        and recipe.element.bits in (4, 8)
        and recipe.scaling is not Scaling.DELAYED
        and not (recipe.square or recipe.hadamard)
        and casts.lower(recipe, -1, Encoding.BF16).formula in _PACKABLE
    ):
        raise InputError(
            f"Raw tensors cannot be kept as {scheme.name!r}. Use an 8- or 4-bit recipe with one "
            "factor for each block of a row, such as mxfp8, fp8_block, mxfp4 or nvfp4."
        )


def pack(tensor: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """Round a tensor, and return the bytes that `schema.packed` describes."""
    matrix = as_matrix(tensor.contiguous())
    data, cast = matrix.data, casts.lower(recipe, -1, matrix.encoding)
    rows, cols = data.shape
    block, bits = min(cast.tile_cols or cols, cols), recipe.element.bits
    extent = backend_for(data.device).read_stats(data).moments if cast.needs_extent else None
    head, table = _head(recipe, block, data.device)
    codes = data.new_zeros(rows * cols + rows * cols % 2, dtype=torch.uint8)
    scales = data.new_empty((rows, -(-cols // block)), dtype=torch.float32)
    for where in pieces(data.shape, (1, cols), PIECE):
        rounded = fake_quantize(data[where], cast.starting_at(where[0].start, 0), extent)
        elements = rounded.elements.clamp(cast.min_value, cast.max_value)
        # The last code is NaN where the format leaves one free. Else NaN spoils its block.
        found = torch.searchsorted(table.nan_to_num(torch.inf), elements.nan_to_num(torch.inf))
        codes[: rows * cols].view(rows, cols)[where] = found.clamp(max=2**bits - 1)
        scales[where[0]] = rounded.scale
    if bits == 4:
        codes = codes[0::2] | (codes[1::2] << 4)
    kept = codes if bits == 4 else codes[: rows * cols]
    return torch.cat([head, scales.reshape(-1).view(torch.uint8), kept])


@functools.lru_cache(maxsize=64)
def _head(recipe: Recipe, block: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bytes before the scales, and the value of each code in rising order."""
    cast, bits = casts.lower(recipe, -1, Encoding.BF16), recipe.element.bits
    # Every value of such a format is also a bfloat16.
    every = torch.arange(2**16, device="cpu").to(torch.uint16).view(torch.bfloat16).float()[None]
    held = every[(round_to_grid(every, cast) == every) & (every != 0)]
    held = held[(held >= cast.min_value) & (held <= cast.max_value)]
    values = torch.cat([held, held.new_zeros(1)]).sort().values
    table = torch.cat([values, values.new_full((2**bits - len(values),), torch.nan)])
    sizes = torch.tensor([bits, block], dtype=torch.int32, device="cpu")
    head = torch.cat([sizes.view(torch.uint8), table.view(torch.uint8)])
    return head.to(device, non_blocking=True), table.to(device, non_blocking=True)
