"""A callback for the Hugging Face Trainer."""

from typing import Any

import transformers

from numscope.capture.agent import Capture, attach, session_behind


class TrainerCallback(transformers.TrainerCallback):
    """Takes the keywords of `attach`. It logs what the Trainer logs, when the Trainer does."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self.capture: Capture | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        # A job that begins afresh resumes nothing, and must not supersede an earlier one's steps.
        start = state.global_step or None
        self.capture = attach(more["model"], **{"start_step": start, **self._settings})

    def on_log(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if not (self.capture and (session := session_behind(self.capture))):
            return
        logs = more.get("logs") or {}
        numbers = {key: value for key, value in logs.items() if isinstance(value, int | float)}
        if session.settings.watch:
            # Its loss is a mean of several steps, without the NaNs. With `watch`, each has its own.
            own = {key: numbers.pop(key) for key in ("loss", "grad_norm") if key in numbers}
            numbers |= {f"trainer_{key}": value for key, value in own.items()}
            # Under label smoothing or a `compute_loss` of one's own, the model returns no loss.
            if "loss" in own and not session.monitor.has_model_loss:
                numbers["loss"] = own["loss"]
        self.capture.log(**numbers)

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if self.capture:
            self.capture.close()
