"""Statistics without padding tokens, and with no wait for the device to say how many there are."""

import dataclasses

import torch

from numscope.kernels.reduction import Pending, Reduction, Result
from numscope.kernels.transfer import Transfer, sent_to
from numscope.schema.fingerprint import Encoding, Fingerprint

# The pattern of `torch.nan`.
_NAN = {Encoding.BF16: 0x7FC0, Encoding.FP16: 0x7E00, Encoding.FP32_TOP16: 0x7FC0}


class Unpadded:
    """A reduction whose statistics leave padding tokens out.

    Padding becomes NaN, which statistics skip, and the host then takes it out of the counts. Recipe
    errors stay those of the whole tensor, as the GEMM saw it.
    """

    def __init__(self, whole: Pending, x: torch.Tensor, real: torch.Tensor) -> None:
        real = sent_to(real, x.device)
        self._whole, self._masked = whole, Reduction(x.masked_fill(~real, torch.nan))
        self._hidden = (~real).sum() * (x.numel() // max(1, real.numel()))
        self._transfer = Transfer(x.device)

    @property
    def device_bytes(self) -> int:
        return self._whole.device_bytes + self._masked.device_bytes

    def result(self) -> Result:
        errors, summary = self._whole.result()[1], self._masked.result()[0]
        hidden, fingerprint = int(self._transfer.fetch(self._hidden)[0]), summary.fingerprint
        counts = fingerprint.counts - hidden * (fingerprint.patterns == _NAN[fingerprint.encoding])
        kept = Fingerprint(
            fingerprint.encoding, fingerprint.patterns[counts > 0], counts[counts > 0]
        )
        return dataclasses.replace(
            summary, numel=summary.numel - hidden, nans=summary.nans - hidden, fingerprint=kept
        ), errors
