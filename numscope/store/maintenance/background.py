"""Work that a server repeats beside its requests."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

log = logging.getLogger("numscope")


@contextlib.contextmanager
def repeating(
    name: str, work: Callable[[threading.Event], None], every_seconds: float
) -> Iterator[None]:
    """Call `work` on a thread until the block ends. Long work should heed the event it is given."""
    stop = threading.Event()

    def loop() -> None:
        while not stop.is_set():
            try:
                work(stop)
            except Exception:
                log.exception("numscope: %s failed, and will be tried again", name)
            stop.wait(every_seconds)

    thread = threading.Thread(target=loop, name=f"numscope-{name}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
