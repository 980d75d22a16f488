"""Reads how the Hugging Face Trainer that is running now weighs its loss."""

import inspect
import sys


def ranks_counted_together() -> int:
    """Return how many ranks' tokens are in the `num_items_in_batch` that the model is given."""
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame = inspect.currentframe() if kind else None
    while frame := frame and frame.f_back:
        # Reading another frame's locals would keep its tensors alive.
        if frame.f_code.co_name == "training_step" and kind:
            trainer = frame.f_locals.get("self")
            if isinstance(trainer, kind) and trainer.args.average_tokens_across_devices:
                copies = getattr(trainer, "get_tp_size", lambda: 1)()
                return int(trainer.accelerator.num_processes // copies)
    return 1
