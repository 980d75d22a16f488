"""Tools that reach the whole process: temporary patches, and a search for live objects."""

import contextlib
import functools
import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Member = TypeVar("Member")


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute of a class or a module until the block ends."""
    original = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        delattr(owner, name) if original is None else setattr(owner, name, original)


class SharedPatch(Generic[Member]):
    """A patch of torch that stays in place while it has any members."""

    def __init__(self, apply: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._apply, self._undo = apply, contextlib.ExitStack()
        self.members: tuple[Member, ...] = ()

    def join(self, member: Member) -> None:
        if not self.members:
            self._undo.enter_context(self._apply())
        self.members += (member,)

    def leave(self, member: Member) -> None:
        self.members = tuple(other for other in self.members if other is not member)
        if not self.members:
            self._undo.close()


def find_instances(kind: type) -> list[Any]:
    """Return every live object of a class. This takes tens of milliseconds, so call it rarely."""
    # No other thread may run while all objects are held: a tuple that it is building would then
    # fail to grow, with a SystemError. So they are listed, tested and let go in one call of C code.
    everything, found = list[Any](), list[Any]()
    listed = itertools.chain.from_iterable(map(gc.get_objects, [None]))
    fits = map(functools.partial(type.__subclasscheck__, kind), map(type, everything))
    stages: tuple[Callable[[], None], ...] = (
        functools.partial(everything.extend, listed),
        functools.partial(found.extend, itertools.compress(everything, fits)),
        everything.clear,
    )
    list(map(operator.call, stages))
    return found
