"""Every plan file that is written reads back as the same plan, and appears whole or not at all."""

import ast
import errno
import os
from pathlib import Path

import pytest

from numscope.analysis.planning.files import plan_values, yaml_text
from numscope.analysis.precision.scores.gemms import GEMMS, GemmKey
from numscope.cli.plan import plan
from numscope.config.plan import Product
from numscope.config.plan_file import load_plan
from numscope.errors import InputError
from numscope.schema import json_text
from tests.analysis.planning.scored import write_scores

NAMES = [
    "🙂",
    "a\\ud83d\\ude42",
    "Tête\u00a0x",
    "a\tb",
    "x\u2028\x85\x7f",
    "a//b/*",
    "[0]",
    "<<",
    "no",
]
LOW = {"recipes": "none,mxfp8", "low_share": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_scores(folder := tmp_path_factory.mktemp("names"), NAMES)
    return str(folder)


def recipes_in(loaded, name):
    [rule] = loaded.rules_for(name, Product.LINEAR)
    return [gemm.name for gemm in rule.scheme.gemms]


@pytest.mark.quick
@pytest.mark.parametrize("file", ["plan.yaml", "plan.json"])
def test_any_name_survives(folder, tmp_path, file):
    plan(store=folder, **LOW, output=tmp_path / file)
    loaded = load_plan(tmp_path / file)
    assert {name: recipes_in(loaded, name) for name in NAMES} == {n: ["mxfp8"] * 3 for n in NAMES}


@pytest.mark.quick
@pytest.mark.parametrize("target", ["te", "torchao"])
def test_any_name_survives_in_a_module(folder, tmp_path, target):
    plan(store=folder, **LOW, target=target, export=(file := tmp_path / "precision.py"))
    [assignment] = [
        node
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.Assign) and node.targets[0].id == "RECIPES"
    ]
    assert set(ast.literal_eval(assignment.value)) == set(NAMES)


def test_a_comment_cannot_break_the_file(tmp_path):
    (file := tmp_path / "plan.yaml").write_text(yaml_text({"default": "fp8"}, ["a\x1b\u2028b: ["]))
    assert load_plan(file) == load_plan("fp8")


@pytest.mark.parametrize(
    ("file", "blocks", "experts"),
    [
        ("plan.json", 16, 256),
        pytest.param("plan.yaml", 61, 256, marks=pytest.mark.thorough),
        pytest.param("plan.json", 61, 384, marks=pytest.mark.thorough),
    ],
)
def test_the_plan_of_a_large_model_reads_back(tmp_path, file, blocks, experts):
    modules = [
        f"model.layers.{block}.mlp.experts.{expert}.{name}_proj"
        for block in range(blocks)
        for expert in range(experts)
        for name in ("gate", "up", "down")
    ]
    wanted = {module: ["mxfp4" if i % 7 else "mxfp8"] * 3 for i, module in enumerate(modules)}
    values = plan_values({GemmKey(m, "linear", g): wanted[m][0] for m in modules for g in GEMMS})
    text = json_text.dumps(values, 2) if file.endswith(".json") else yaml_text(values, [])
    assert len(text) > 2**20
    (tmp_path / file).write_text(text)
    loaded = load_plan(tmp_path / file)
    assert {module: recipes_in(loaded, module) for module in modules} == wanted


def test_the_first_match_wins_among_names_and_globs():
    loaded = load_plan({"layers": {"a.x": "fp8", "a.*": "mxfp8", "a.y": "mxfp4"}})
    assert [recipes_in(loaded, name)[0] for name in ("a.x", "a.y")] == ["fp8", "mxfp8"]


def test_a_link_is_written_through(folder, tmp_path):
    (link := tmp_path / "latest.yaml").symlink_to(tmp_path / "plan.yaml")
    plan(store=folder, **LOW, output=link)
    assert link.is_symlink()
    assert recipes_in(load_plan(tmp_path / "plan.yaml"), "no") == ["mxfp8"] * 3


def test_a_pipe_is_not_replaced(folder, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        plan(store=folder, **LOW, output=pipe)
        assert b"default: none" in reader.read()


def test_a_full_disk_leaves_the_old_plan(folder, tmp_path, monkeypatch):
    def write_half(path, text, **_):
        path.write_bytes(text[:20].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    (file := tmp_path / "plan.yaml").write_text("default: fp8")
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(InputError, match="No space left"):
        plan(store=folder, **LOW, output=file)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "plan.yaml": "default: fp8"
    }
