"""An exported file appears whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from numscope.config.user_files import expanded
from numscope.errors import InputError, NumscopeError


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Give a temporary path to write to, which replaces `target` when the block ends."""
    target = expanded(target)
    draft = target.parent / f".numscope-{secrets.token_hex(4)}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        # Without this, a crash after the rename can leave an empty file under the final name.
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except NumscopeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
