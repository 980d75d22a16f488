"""Reads the commands that a script is about to run, as no guard follows it into those."""

import contextlib
import glob
import itertools
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# Which operands each program changes.
_CHANGED = {
    **dict.fromkeys(("rm", "rmdir", "unlink", "mv", "truncate", "tee"), slice(None)),
    **dict.fromkeys(("cp", "ln", "rsync"), slice(-1, None)),
}
_LAUNCHERS = ("python", "torchrun", "accelerate", "deepspeed")
_SHELLS, _REDIRECTIONS = ("sh", "bash", "zsh"), (">", ">>", "&>")


class Command:
    """The command of an audit event of `os.system` or `subprocess.Popen`."""

    def __init__(self, event: str, args: Sequence[Any]) -> None:
        is_shell = event == "os.system"
        words = ["sh", "-c", os.fsdecode(args[0])] if is_shell else [*map(os.fsdecode, args[1])]
        self._folder = Path("." if is_shell else os.fsdecode(args[2] or "."))
        has_line = len(words) > 2 and Path(words[0]).name in _SHELLS and words[1] == "-c"
        self._calls = _split(words[2]) if has_line else [words]
        self.text = words[2] if has_line else shlex.join(words)

    def starts(self, script: Path) -> bool:
        """Return whether it runs this script again, as Lightning does for each further rank."""
        return any(
            os.path.realpath(self._folder / word) == str(script)
            for program, *words in self._calls
            if Path(program).name.startswith(_LAUNCHERS)
            for word in words
        )

    def changed_paths(self) -> Iterator[Path]:
        """Yield the paths that it would write over or delete, as far as its words say."""
        for program, *words in self._calls:
            operands = [word for word in words if not word.startswith("-")]
            targets = operands[_CHANGED.get(Path(program).name, slice(0))]
            targets += [b for a, b in itertools.pairwise(words) if a in _REDIRECTIONS]
            for target in targets:
                pattern = os.path.expandvars(os.path.expanduser(target))  # noqa: PTH111
                for found in (target, *glob.glob(pattern, root_dir=self._folder)):  # noqa: PTH207
                    yield self._folder / found


def _split(line: str) -> list[list[str]]:
    """Split a shell's line into its programs' calls."""
    lexer = shlex.shlex(line.replace("\n", ";"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    calls: list[list[str]] = [[]]
    with contextlib.suppress(ValueError):  # The shell will refuse it too.
        for word in lexer:
            if set(word) <= set(";&|()"):
                calls.append([])
            else:
                calls[-1].append(word)
    return [call for call in calls if call]
