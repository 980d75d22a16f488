"""What Megatron and TransformerEngine keep outside their modules, and a probe must not change."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from numscope.tracing.runtime import patched
from numscope.tracing.te.state import fp8_manager

# Their objects hold state of a pass, as a script's own may.
PACKAGES = ("megatron", "transformer_engine")
_FP8_METHODS = (
    *("is_fp8_enabled", "is_fp8_calibration"),
    *("autocast_enter", "autocast_exit", "fp8_autocast_enter", "fp8_autocast_exit"),
)
_PARALLELISMS = ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")
_SETTINGS = {
    "cuda_graph_impl": "replays the real weights",
    "enable_cuda_graph": "replays the real weights",
    "cpu_offloading": "counts the passes",
    "fine_grained_activation_offloading": "counts the passes",
    "moe_router_fusion": "chooses experts where torch does not see it",
    "moe_enable_routing_replay": "records every choice of experts",
}


def global_state() -> list[tuple[Any, str]]:
    """List each variable that a pass changes, with the module or the class that has it."""
    return [x for x in _find_global_state(len(sys.modules)) if getattr(*x) is not None]


@functools.lru_cache(maxsize=1)
def _find_global_state(_module_count: int) -> list[tuple[Any, str]]:
    """Megatron calls them trackers: those of the RNGs, and the sums of auxiliary losses."""
    found: list[tuple[Any, str]] = []
    for name, module in list(sys.modules.items()):
        if not name.startswith(("megatron.core.", "transformer_engine.pytorch.distributed")):
            continue
        for key, value in vars(module).items():
            if key.endswith("_TRACKER"):
                found.append((module, key))
            elif isinstance(value, type) and value.__module__ == name:
                # The second tells each recomputation whether it is to update the FP8 scales.
                found += [
                    (value, x) for x in ("tracker", "_is_first_fp8_module") if x in vars(value)
                ]
    return found


def overrides(owner: object) -> dict[str, Any]:
    """Return the attributes that an object must have in a probe's pass."""
    # A wgrad that is delayed would join the real ones in their queue.
    return {"enabled": False} if type(owner).__name__ == "WeightGradStore" else {}


def active_recipe() -> Any:
    """Return the recipe of TransformerEngine's autocast, if that is on."""
    manager = fp8_manager()
    return manager.get_fp8_recipe() if manager and manager.is_fp8_enabled() else None


@contextlib.contextmanager
def without_quantization(recipe: Any) -> Iterator[None]:
    """Turn TransformerEngine's autocast off, so that no scale or history is read or changed."""
    with contextlib.ExitStack() as undo:
        if manager := fp8_manager():
            for name in _FP8_METHODS:
                undo.enter_context(patched(manager, name, lambda *_, **__: False))
            if recipe is not None:
                # Experts' tokens are padded by it, and must line up with the real pass's.
                undo.enter_context(patched(manager, "get_fp8_recipe", lambda: recipe))
            # All that is left of it puts the manager's flags back at the end.
            module = sys.modules[manager.__module__]
            undo.enter_context(getattr(module, "autocast", module.fp8_autocast)(enabled=False))
        yield


def find_obstacle(module: nn.Module) -> str | None:
    """Say why a second pass through this module would disturb training, or tell nothing."""
    if not any(kind.__module__.startswith(PACKAGES) for kind in type(module).__mro__):
        return None
    config = getattr(module, "config", None)
    if any(getattr(config, f"{kind}_parallel_size", 1) > 1 for kind in _PARALLELISMS) or (
        getattr(module, "tp_size", 1) > 1
    ):
        return (
            "the model is spread over ranks, by tensor, pipeline, context or expert parallelism. "
            "Probe a few steps with data parallelism alone"
        )
    for setting, effect in _SETTINGS.items():
        if getattr(config, setting, None) not in (None, False, "none"):
            return f"Megatron's {setting} {effect}. Probe a few steps without it"
    return None
