"""A failure inside capture is logged once and stored as a miss, and training goes on."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from numscope.capture import termination
from numscope.capture.torch_private import uncompiled

log = logging.getLogger("numscope")


class Faults:
    """`miss(cause, message, module, role)` stores something that capture did not record."""

    def __init__(
        self, strict: bool, record_event: Callable[..., None], miss: Callable[..., None]
    ) -> None:
        self.strict, self._record_event, self.miss = strict, record_event, miss
        self._reported: set[tuple[str, object]] = set()
        self._lock = threading.Lock()

    def notice(self, kind: str, message: str, once: object = None, **place: Any) -> None:
        """Log and record something that the user should know; once for each `kind` and `once`."""
        with self._lock:
            if (kind, once) in self._reported:
                return
            self._reported.add((kind, once))
        log.warning("numscope: %s", message)
        self._record_event(kind, message, **place)

    def has_noticed(self, kind: str) -> bool:
        with self._lock:
            return any(noticed == kind for noticed, _ in self._reported)

    def failed(
        self,
        error: Exception,
        module: str | None = None,
        role: str | None = None,
        missed: bool = True,
    ) -> None:
        """Report an error of capture's own. `missed` is false if no answer depends on the work."""
        if self.strict or termination.came_from_handler(error):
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
        """For hooks. It returns None, which leaves what torch passed in unchanged."""

        @uncompiled
        def call(*args: Any) -> None:
            try:
                function(*args)
            except Exception as error:
                self.failed(error, module)

        return call
