"""Every block of code in the manual runs: a page's in order, in a fresh copy of `workspace`.

After a block that attaches capture, the model is trained. A block that cannot run here has a mark
on the line before it, and is then only parsed. The second form spares the commands that begin so:

    <!-- not run: the reason -->
    <!-- not run "numscope serve": the reason -->
"""

import contextlib
import functools
import importlib.util
import itertools
import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import duckdb
import pytest
import torch
import yaml

import numscope
from numscope import capture
from numscope.cli import main
from numscope.config.cards import load_card
from numscope.config.plan_file import load_plan
from numscope.config.settings import load_settings
from numscope.diagnoses.kinds import KINDS
from numscope.errors import InputError
from tests.api.clients import client_for
from tests.docs import pages, workspace
from tests.processes import ROOT

SHELLS = ("sh", "console")
# Diagrams, output, and a file of variables.
NO_CODE = ("text", "ini")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    workspace.fill(folder := tmp_path_factory.mktemp("workspace"))
    return folder


@pytest.mark.parametrize("page", [page for page in pages.PAGES if pages.blocks_of(page)])
def test_the_code_runs(page, prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "workspace"))
    # `numscope run` changes these.
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", [])
    names = workspace.given_names()
    with mock.patch.dict(KINDS), contextlib.ExitStack() as undo:
        for block in pages.blocks_of(page):
            if block.language in NO_CODE or "" in block.spared:
                continue
            if block.language in SHELLS:
                for line in block.commands:
                    if not line.startswith(block.spared):
                        run_command(line, monkeypatch)
            elif block.language == "python":
                run_python(block.code, names, undo)
            elif block.language == "sql":
                assert len(numscope.open().sql(block.code)), block.code
            else:
                load_file(block)


@pytest.mark.parametrize("page", pages.PAGES)
def test_every_block_parses(page):
    blocks = pages.blocks_of(page)
    assert sum(len(block.spared) for block in blocks) == sum(
        line.startswith("<!-- not run") for line in pages.text_of(page).splitlines()
    ), "A mark needs a reason, and a block on the next line"
    assert "```" not in pages.prose_of(page)
    for block in blocks:
        if block.language in SHELLS:
            assert all(any(c.startswith(start) for c in block.commands) for start in block.spared)
            for line in block.commands:
                parse_command(line)
        elif block.language not in NO_CODE:
            assert block.language in PARSERS, f"Name the language of: {block.code}"
            PARSERS[block.language](block.code)


PARSERS = {
    "python": lambda code: compile(code, "the manual", "exec"),
    "sql": duckdb.extract_statements,
    "yaml": yaml.safe_load,
    "json": yaml.safe_load,
}


def run_python(code, names, undo):
    """`undo` takes the simulations that the page leaves on, for its later blocks."""
    attach, attached = capture.attach, []

    def attach_and_note(model, *args, **kwargs):
        attached.append((model, handle := attach(model, *args, **kwargs)))
        undo.callback(handle.close)
        return handle

    def simulate(*args, simulate=numscope.simulate, **kwargs):
        undo.callback((simulation := simulate(*args, **kwargs)).remove)
        return simulation

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capture, "attach", attach_and_note)
        patch.setattr(numscope, "simulate", simulate)
        exec(code, names)
    for model, handle in attached:
        with handle:
            # A block that builds a lone layer runs it too.
            if not isinstance(model, torch.nn.Linear):
                workspace.train(model)


def load_file(block):
    """As settings, a plan or a card. Each refuses the keys of the others."""
    (path := Path(f"block.{block.language}")).write_text(block.code, encoding="utf-8")
    refusals = []
    for load in (lambda name: load_settings(name, {}), load_plan, load_card):
        try:
            return load(str(path))
        except InputError as refusal:
            refusals.append(str(refusal))
    raise AssertionError(refusals)


def words_of(line):
    """The variables that the line sets, and its command."""
    words = shlex.split(line.removeprefix("export "), comments=True)
    variables = list(itertools.takewhile(re.compile(r"\w+=").match, words))
    return dict(word.split("=", 1) for word in variables), words[len(variables) :]


def run_command(line, monkeypatch):
    variables, words = words_of(line)
    with monkeypatch.context() if words else contextlib.nullcontext(monkeypatch) as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        if words[:1] == ["curl"]:
            ask_the_api(words)
        elif words:
            assert words[0] == "numscope", f"This needs a mark that says why it is not run: {line}"
            sys.argv = words
            with pytest.raises(SystemExit) as end:
                main()
            # A check may fail the tiny model, and two traces may differ.
            assert end.value.code in ((0, 1) if words[1] in ("check", "diff") else (0,)), line


def ask_the_api(words):
    """In this process, whatever host the line names."""
    [path] = [found[1] for word in words if (found := re.fullmatch(r"[\w:/.]+?(/api/.*)", word))]
    body = words[words.index("--json") + 1] if "--json" in words else None
    client, headers = client_for(None), {"Content-Type": "application/json"}
    answer = client.request("POST" if body else "GET", path, content=body, headers=headers)
    assert answer.is_success, answer.text


declared_commands = functools.cache(pages.commands)


def parse_command(line):
    """Against what the repository declares. Other programs' options cannot be checked."""
    words = words_of(line)[1]
    if words[:1] == ["make"]:
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), line
    elif words[:2] == ["python", "-m"] and words[2] != "numscope":
        assert importlib.util.find_spec(words[2]), line
    elif "numscope" in words[:-1]:
        name, *arguments = words[words.index("numscope") + 1 :]
        command = declared_commands()[name]
        if arguments and arguments[0] in getattr(command, "commands", ()):
            command = command.commands[arguments.pop(0)]
        command.make_context(name, arguments)
