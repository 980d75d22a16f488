"""The kernels that pad each expert's tokens for a quantized GEMM, and take the padding off."""

from tests import te_extension as _tex


@_tex._kernel
def fused_multi_row_padding(source, out, rows, padded_rows):
    out.zero_()
    for part, padded in zip(source.split(rows), out.split(padded_rows), strict=True):
        padded[: len(part)] = part


@_tex._kernel
def fused_multi_row_unpadding(source, out, padded_rows, rows):
    for padded, part in zip(source.split(padded_rows), out.split(rows), strict=True):
        part.copy_(padded[: len(part)])
