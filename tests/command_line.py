"""The `numscope` program, run in this process."""

import contextlib
import functools
import io
import re
import subprocess
import sys
from unittest import mock

import typer
from rich.cells import cell_len

from numscope.cli import main
from tests.processes import Printed

# Building every command takes longer than running most.
_get_command = functools.cache(typer.main.get_command)


def numscope(*arguments, status=0, stdin=b""):
    """Its stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["numscope", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        mock.patch.object(typer.main, "get_command", _get_command),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as ended:
            code = ended.code
    assert code == status, err.getvalue()
    return Printed(out.getvalue()), Printed(err.getvalue())


def suggestions(printed):
    """The words that a shell makes of each suggested command. The output must end with one."""
    pattern = r"^  (?:\S*numscope|\S*python\S* -m numscope) ((?:.*\\\n)*.*)\n"
    found = list(re.finditer(pattern, printed, re.M))
    assert found[-1].end() == len(printed)
    shells = (["sh", "-c", rf"printf '%s\0' {command[1]}"] for command in found)
    return [subprocess.check_output(shell, text=True).split("\0")[:-1] for shell in shells]


def check_width(*texts):
    assert [line for text in texts for line in text.splitlines() if cell_len(line) > 100] == []
