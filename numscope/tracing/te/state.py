"""Finds TransformerEngine's global state: whether its autocast is on, and under which recipe."""

import sys
from typing import Any


def fp8_manager() -> Any:
    """Return `FP8GlobalStateManager`, or None if the library is not loaded."""
    # Earlier versions have it in `fp8`.
    modules = (sys.modules.get(f"transformer_engine.pytorch.{x}") for x in ("quantization", "fp8"))
    return next((module.FP8GlobalStateManager for module in modules if module), None)
