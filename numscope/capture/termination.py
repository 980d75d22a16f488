"""Stores what has been captured when SIGTERM arrives, then lets the signal take its course.

A Python handler cannot run while the main thread is blocked, as it is in a collective. A thread
therefore listens on the interpreter's wakeup pipe, which is written as soon as a signal arrives. It
saves each capture, and then ends the process or has the script's own handler called.

The script does not see any of this: `signal.signal`, `getsignal` and `set_wakeup_fd` go on setting
and giving the script's own, so code that chains handlers behaves as it would without capture.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from signal import SIGTERM
from types import FrameType
from typing import Any

from numscope.tracing.error_log import ErrorLog

# After so long the signal takes its course, whether or not everything is stored.
GRACE_SECONDS = 7.0
# What the handler writes to the pipe. No signal has this number.
_HANDLER_RAN = 255

# Saves one capture by a deadline, and holds its training still until the block ends.
Save = Callable[[float], contextlib.AbstractContextManager[None]]

_set_handler, _get_handler, _set_pipe = _signal.signal, _signal.getsignal, signal.set_wakeup_fd
_savers: list[Save] = []
_listener: "_Listener | None" = None


def join(saver: Save) -> None:
    global _listener
    _savers.append(saver)
    # Only the main thread may set handlers, and a handler that C code set cannot be called later.
    if not _listener and _can_set_handlers() and _get_handler(SIGTERM) is not None:
        _listener = _Listener()


def leave(saver: Save) -> None:
    """Stop saving one capture. Call it without the saver's lock, as it waits for a signal."""
    global _listener
    if saver in _savers:
        _savers.remove(saver)
    if _listener and not _savers and _can_set_handlers():
        listener, _listener = _listener, None
        listener.uninstall()
        listener.thread.join(GRACE_SECONDS + 1)


def is_fatal() -> bool:
    """Return whether SIGTERM ends the process, as it does if the script has no handler."""
    return _kills(signal.getsignal(SIGTERM))


def wait_for_signal() -> None:
    """Hold training back while a signal is being dealt with. Call it without any saver's lock."""
    deadline = time.monotonic() + GRACE_SECONDS
    while _listener and _listener.is_busy and time.monotonic() < deadline:
        time.sleep(0.001)


class _Listener:
    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        # The script's handler as the signal came, which it may have changed by the time of saving.
        self._due_handler: Any = None
        # Whether the next signal is the one that the thread sent, once all was saved.
        self._saved = False
        # Such signals that have not come through the pipe yet.
        self._echoes = 0
        self._script_pipe = _set_pipe(self._write, warn_on_full_buffer=False)
        self.thread = threading.Thread(target=self._listen, name="numscope-sigterm", daemon=True)
        self.thread.start()
        self._script_handler = _get_handler(SIGTERM)
        self._set_script_handler(SIGTERM, self._script_handler)
        _signal.signal, _signal.getsignal = self._set_script_handler, self._get_script_handler
        signal.set_wakeup_fd = self._set_script_pipe

    @property
    def is_busy(self) -> bool:
        return self._due_handler is not None and threading.current_thread() is not self.thread

    def uninstall(self, in_child: bool = False) -> None:
        _signal.signal, _signal.getsignal = _set_handler, _get_handler
        signal.set_wakeup_fd = _set_pipe
        _set_handler(SIGTERM, self._script_handler)
        # The script may have set its own pipe through a name that it had imported before.
        if (current := _set_pipe(self._script_pipe)) != self._write:
            _set_pipe(current)
        os.close(self._write)
        if in_child:
            os.close(self._read)

    def _set_script_handler(self, number: int, handler: Any) -> Any:
        if number != SIGTERM:
            return _set_handler(number, handler)
        _set_handler(
            SIGTERM, self._handle if callable(handler) or _is_default(handler) else handler
        )
        earlier, self._script_handler = self._script_handler, handler
        return earlier

    def _get_script_handler(self, number: int) -> Any:
        return self._script_handler if number == SIGTERM else _get_handler(number)

    def _set_script_pipe(self, pipe: int, /, *, warn_on_full_buffer: bool = True) -> int:
        # This raises off the main thread, as the script may expect.
        _set_pipe(self._write, warn_on_full_buffer=False)
        earlier, self._script_pipe = self._script_pipe, pipe
        return earlier

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """Never wait here: the interrupted code may hold a lock that saving needs."""
        saved, self._saved = self._saved, False
        if not saved:
            self._due_handler = self._script_handler
            with contextlib.suppress(BlockingIOError):
                os.write(self._write, bytes([_HANDLER_RAN]))
            return
        handler, self._due_handler = self._due_handler, None
        try:
            handler(number, frame)
        except BaseException as error:
            ErrorLog.from_signal_handler = error
            raise

    def _listen(self) -> None:
        while numbers := os.read(self._read, 256):
            terms = numbers.count(SIGTERM)
            echoes = min(terms, self._echoes)
            self._echoes -= echoes
            # asyncio learns of signals from its own pipe, and should learn of this one when saved.
            others = bytes(n for n in numbers if n not in (SIGTERM, _HANDLER_RAN))
            if self._script_pipe != -1:
                with contextlib.suppress(OSError):
                    os.write(self._script_pipe, others + bytes([SIGTERM] * echoes))
            if terms > echoes or _HANDLER_RAN in numbers:
                self._save_and_deliver(handler_waits=_HANDLER_RAN in numbers)
        os.close(self._read)

    def _save_and_deliver(self, handler_waits: bool) -> None:
        once = threading.Lock()

        def deliver() -> None:
            if once.acquire(blocking=False):
                self._deliver(handler_waits)

        timer = threading.Timer(GRACE_SECONDS, deliver)
        timer.daemon = True
        # No thread can start while the interpreter exits, and by then every capture has closed.
        with contextlib.suppress(RuntimeError):
            timer.start()
        deadline = time.monotonic() + GRACE_SECONDS - 1
        with contextlib.ExitStack() as held:
            for saver in list(_savers):
                held.enter_context(saver(deadline))
            deliver()
        timer.cancel()

    def _deliver(self, handler_waits: bool) -> None:
        handler = self._script_handler if self._due_handler is None else self._due_handler
        if _kills(handler):
            # Unlike `signal.signal`, this works on any thread.
            ctypes.pythonapi.PyOS_setsig(SIGTERM.value, None)
            signal.raise_signal(SIGTERM)
        elif handler_waits and callable(self._due_handler):
            self._saved, self._echoes = True, self._echoes + 1
            signal.pthread_kill(threading.main_thread().ident or 0, SIGTERM)
        elif handler_waits:
            self._due_handler = None


def _kills(handler: Any) -> bool:
    # The kernel ignores the SIGTERM of a container's first process, unless that has a handler.
    return _is_default(handler) and os.getpid() != 1


def _is_default(handler: Any) -> bool:
    return not callable(handler) and handler == signal.SIG_DFL


def _can_set_handlers() -> bool:
    return os.name == "posix" and threading.current_thread() is threading.main_thread()


# Until a forked child has let go of the pipe, its own SIGTERM would end its parent.
_mask = threading.local()


def _before_fork() -> None:
    _mask.earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM] if _listener else [])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _mask.earlier)


def _after_fork_in_child() -> None:
    global _listener
    _savers.clear()
    if _listener:
        _listener.uninstall(in_child=True)
        _listener = None
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
