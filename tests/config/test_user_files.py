"""Each kind of file that users write, as they save it, and past its limits."""

import json
import os
import time

import pytest
import torch

from numscope.analysis.cost.from_config import read_config
from numscope.config.cards import load_card
from numscope.config.plan_file import load_plan
from numscope.config.settings import load_settings
from numscope.config.yaml_file import YamlFile
from numscope.errors import InputError
from tests.analysis.cost.configs import LLAMA_1B
from tests.command_line import numscope
from tests.processes import python
from tests.records import record_of, writer_for

KINDS = {
    "numscope.yaml": (lambda path: load_settings(path, {}), "run: café\nevery: 10\n"),
    "plan.yaml": (load_plan, "default: fp8\nlayers:\n  tête: none\n"),
    "card.yaml": (load_card, "like: h100\nname: café\nmemory_gib: 64\n"),
    "config.json": (read_config, "// Llama, café\n" + json.dumps(LLAMA_1B, indent=1)),
}


def saved(folder, name, content):
    (path := folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.quick
@pytest.mark.parametrize("name", KINDS)
def test_any_encoding_and_line_end_gives_the_clean_result(tmp_path, name):
    read, text = KINDS[name]
    (folder := tmp_path / "mes données").mkdir()
    clean = read(saved(tmp_path, name, text))
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for end in ("\n", "\r\n", "\r"):
            assert read(saved(folder, name, text.replace("\n", end).encode(encoding))) == clean


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_file_has_the_limits(tmp_path, name):
    (read, _), path = KINDS[name], saved(tmp_path, name, "[" * 17)
    with pytest.raises(InputError, match="16 deep"):
        read(path)
    os.truncate(path, 2**26 + 1)
    with pytest.raises(InputError, match="over 67,108,864 bytes"):
        read(path)


MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(12)
)
HUGE = {
    "values": ("[" + "a," * 4_000_001 + "]", "over 4,000,000 keys and values"),
    "long text again": (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 200}]", "fewer aliases"),
    "endless": ("run: &a [*a]", "fewer aliases"),
    "endless merge": ("&a {<<: *a}", "fewer aliases"),
    "merges": (MERGES, "fewer aliases"),
    "spaces": (f"ranks: 1{' ' * 100_000}-x", "Expected a number from 0"),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_file_is_refused_quickly(tmp_path, name):
    content, message = HUGE[name]
    path, began = saved(tmp_path, "numscope.yaml", content), time.thread_time()
    with pytest.raises(InputError, match=message):
        load_settings(path, {})
    assert time.thread_time() - began < 3


MALFORMED = [
    ("a.yaml", "run: a\revery: 1\rinclude: [*.x]", "line 3, is not valid YAML.*in quotes"),
    ("a.yaml", "# \u2028\u2028\u2028\nrun: [a", "is not valid YAML"),
    ("a.yaml", "```yaml\nrun: a\n```", "line 1.*Markdown"),
    ("a.yaml", 'store: "C:\\Users\\me"', "line 1.*single quotes"),
    ("a.yaml", "run: a\nevery: 1\x1a", r"line 2.*control character U\+001A"),
    ("a.yaml", "<<: 1", "line 1: << takes keys with values"),
    ("a.json", '{\n\t"a": 1\n\t"b": 2}', r"line 3, is not valid JSON: (?!.*tabs)"),
    ("a.json", '{"a": \u201cb: c: d\u201d}', "curly quotes"),
]


@pytest.mark.parametrize(("name", "content", "message"), MALFORMED)
def test_a_broken_file_is_explained(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        YamlFile(saved(tmp_path, name, content))


def test_a_merge_key_fills_in_what_a_mapping_leaves_out(tmp_path):
    text = "layers:\n  a: &low {fprop: mxfp4, wgrad: fp8}\n  b: {<<: *low, wgrad: none}"
    layers = {"a": {"fprop": "mxfp4", "wgrad": "fp8"}, "b": {"fprop": "mxfp4", "wgrad": "none"}}
    assert YamlFile(saved(tmp_path, "plan.yaml", text)).values == {"layers": layers}


def test_json_may_escape_a_character_as_a_surrogate_pair(tmp_path):
    text = json.dumps(LLAMA_1B | {"note": "\U0001f999"})
    assert read_config(saved(tmp_path, "config.json", text)) == read_config(LLAMA_1B)


@pytest.fixture
def store(tmp_path):
    folder = tmp_path / "l'été [1] 100%" / "mes données"
    writer_for(folder, "café").write([record_of(torch.ones(2, 32), ["fp8"], True, module="tête")])
    return folder


def test_paths_may_have_spaces_accents_and_a_tilde(store, monkeypatch):
    monkeypatch.setenv("HOME", str(store.parent))
    monkeypatch.chdir(store.parent)
    at = ("--store", "~/mes données")
    numscope("export", "~/où ça/é.safetensors", *at)
    numscope("import", "où ça/é.safetensors", "--run", "déjà vu", *at)
    numscope("runs", "compact", *at)
    found = numscope("sql", "select run, numel from tensors order by 1", "--csv", *at)[0]
    assert found.splitlines() == ["run,numel", "café,64", "déjà vu,64"]
    assert "There is no store" in numscope("runs", "--store", "~no such user", status=2)[1]
    assert "Cannot read" in numscope("formats", "--config", "~$numscope.yaml", status=2)[1]


def test_a_terminal_without_accents_gets_escapes_and_csv_stays_utf8(store):
    def printed(*flags):
        command = ("-m", "numscope", "sql", "select run from runs", "--store", store, *flags)
        return python(*command, cwd=store, PYTHONIOENCODING="ascii").stdout.split()

    assert printed() == ["run", "caf\\xe9"]
    assert printed("--csv") == ["run", "café"]
