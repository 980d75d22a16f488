"""The state of delayed scaling."""

from collections.abc import Mapping

import torch

from numscope.formats import Recipe
from numscope.kernels import totals


class AmaxHistory:
    """The maxima that `fp8_delayed` has seen of one tensor.

    Pass the same object with each new value of the tensor. A call scales by the maxima of
    earlier calls (by 1 on the first), then adds its own. It stays on the tensor's device.
    """

    def __init__(self) -> None:
        self._maxima: torch.Tensor | None = None
        self._amax: torch.Tensor | None = None

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The history's tensors. They are never changed in place, so they need no copy."""
        if self._maxima is None or self._amax is None:
            return {}
        return {"maxima": self._maxima, "amax": self._amax}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self._maxima, self._amax = state.get("maxima"), state.get("amax")

    def advance(self, moments: torch.Tensor, recipe: Recipe) -> torch.Tensor:
        """Add a value's maximum, and return the extent that the value is scaled by."""
        extent = torch.zeros_like(moments)
        if self._amax is not None:
            extent[totals.MAX] = self._amax
        amax = moments[totals.MAX : totals.NEG_MIN + 1].amax(0, keepdim=True).clamp(min=0)
        amax = torch.where(moments[totals.INFS] > 0, torch.inf, amax)
        earlier = amax[:0] if self._maxima is None else self._maxima.to(amax.device)
        self._maxima = torch.cat([earlier, amax])[-recipe.history :]
        chosen = self._maxima.max() if recipe.algo == "max" else self._maxima[-1]
        # As in TransformerEngine, a maximum of zero or infinity keeps the last scale.
        self._amax = torch.where((chosen > 0) & chosen.isfinite(), chosen, extent[totals.MAX])
        return extent


class WarmHistory(AmaxHistory):
    """A history that is joined midway. The steps that it missed count as like the first it sees."""

    def advance(self, moments: torch.Tensor, recipe: Recipe) -> torch.Tensor:
        if self._maxima is None:
            super().advance(moments, recipe)
        return super().advance(moments, recipe)


class FrozenHistory(AmaxHistory):
    """One step of a history, for each piece of a tensor that is measured in pieces."""

    def __init__(self, history: AmaxHistory, moments: torch.Tensor, recipe: Recipe) -> None:
        self._extent = history.advance(moments, recipe)

    def advance(self, moments: torch.Tensor, recipe: Recipe) -> torch.Tensor:
        return self._extent


class GivenScale(AmaxHistory):
    """In place of a history, the float32 factor from value to element that a library used."""

    def __init__(self, multiplier: torch.Tensor) -> None:
        self._multiplier = multiplier

    def advance(self, moments: torch.Tensor, recipe: Recipe) -> torch.Tensor:
        # Kernels divide by a maximum. Of three neighbours, take the one that gives the same bits.
        target = torch.full_like(self._multiplier, recipe.grid.max_value)
        amax = target / self._multiplier
        near = torch.stack([amax, amax.nextafter(2 * amax), amax.nextafter(amax / 2)])
        best = (target / near - self._multiplier).abs().argmin(0, keepdim=True)
        extent = torch.zeros_like(moments)
        extent[totals.MAX : totals.MAX + 1] = near.gather(0, best)
        return extent


class SingleStepHistory(AmaxHistory):
    """One step of a history, taken at the first use: for a value that is rounded several times."""

    def __init__(self, history: AmaxHistory) -> None:
        self._history = history
        self._extent: torch.Tensor | None = None

    def advance(self, moments: torch.Tensor, recipe: Recipe) -> torch.Tensor:
        if self._extent is None:
            self._extent = self._history.advance(moments, recipe)
        return self._extent
