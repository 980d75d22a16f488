"""Every command of the program. It loads no torch, so a fresh process can check that none does."""

import sys

from typer.main import get_command

from numscope.cli.analyses import commands
from numscope.cli.app import app
from tests.command_line import numscope


def command_tree():
    """Each command by its words after `numscope`."""
    root = get_command(app)
    # The root has only stand-ins for these.
    root.commands.update(get_command(commands.program()).commands)

    def walk(words, command):
        yield words, command
        for name, child in getattr(command, "commands", {}).items():
            yield from walk((*words, name), child)

    return dict(walk((), root))


def help_of(words):
    return numscope(*words, "--help")[0]


if __name__ == "__main__":
    for words in command_tree():
        help_of(words)
        assert "torch" not in sys.modules, f"The help of {words} loads torch."
