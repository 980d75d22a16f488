"""Keeps numscope's own failures out of training: each is logged once and stored as a miss."""

import logging
import threading
from collections.abc import Callable
from typing import Any, ClassVar

from numscope.kernels.transfer import is_recording
from numscope.tracing.torch_private import uncompiled

log = logging.getLogger("numscope")


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


class ErrorLog:
    """`miss(cause, message, module, role)` stores that something was not recorded."""

    # What the script's signal handler last raised. It may have interrupted one of our hooks.
    from_signal_handler: ClassVar[BaseException | None] = None

    def __init__(
        self,
        strict: bool,
        record_event: Callable[..., None] = _ignore,
        miss: Callable[..., None] = _ignore,
    ) -> None:
        self.strict, self._record_event, self.miss = strict, record_event, miss
        self._reported: set[tuple[str, object]] = set()
        self._lock = threading.Lock()

    def notice(self, kind: str, message: str, once: object = None, **place: Any) -> None:
        """Log and store something that the user should know, once for each `kind` and `once`."""
        with self._lock:
            if (kind, once) in self._reported:
                return
            self._reported.add((kind, once))
        log.warning("numscope: %s", message)
        self._record_event(kind, message, **place)

    def has_noticed(self, kind: str) -> bool:
        with self._lock:
            return any(noticed == kind for noticed, _ in self._reported)

    def must_raise(self, error: Exception) -> bool:
        return self.strict or error is self.from_signal_handler

    def failed(
        self,
        error: Exception,
        module: str | None = None,
        role: str | None = None,
        missed: bool = True,
    ) -> None:
        """Report an error of our own. `missed` is false if no answer depends on the lost work."""
        if self.must_raise(error):
            raise error
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        origin = type(error), trace and trace.tb_frame.f_code, trace and trace.tb_lineno
        where = "" if module is None else f" at {module!r}" + (f" ({role})" if role else "")
        cause = f"{type(error).__name__}: {error}".rstrip(".")
        self.notice(
            "capture_error",
            f"Capture failed{where}: {cause}. Records that fail this way are skipped, and "
            "training goes on. strict=True raises instead.",
            once=origin,
            module=module,
            role=role,
        )
        if missed:
            self.miss("failed", f"Capture failed with {cause[:300]}.", module, role)

    def guarded(
        self, function: Callable[..., Any], module: str | None = None
    ) -> Callable[..., None]:
        """Wrap a hook so that it cannot raise, and returns None, which torch takes as no change.

        While a CUDA graph is recorded it does nothing, as its kernels would become the graph's.
        """

        @uncompiled
        def call(*args: Any) -> None:
            try:
                if not is_recording():
                    function(*args)
            except Exception as error:
                self.failed(error, module)

        return call
