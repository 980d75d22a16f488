"""torch's private APIs stay in one file, which says so when one is gone."""

import ast
import re
import runpy

import pytest
import torch

from numscope import NumscopeError
from numscope.tracing import torch_private
from tests.processes import ROOT

HOME = "numscope/tracing/torch_private.py"
# Private names of other libraries: those of named tuples, Python, Numba, Megatron, DeepSpeed, W&B.
NOT_TORCHS = {"_asdict", "_fields", "_make", "_replace", "_exit", "_getframe", "_nrt"}
NOT_TORCHS |= {"_BaseDataParallel", "_zero_padding", "_teardown_hooks"}
# TransformerEngine's quantized tensors and its cache of weights, and torchao's settings.
NOT_TORCHS |= {"_quantizer", "_fp8_dtype", "_scale_inv", "_with_gemm_swizzled_scales"}
NOT_TORCHS |= {"_fp8_workspaces", "_float8_linear_config"}
# The kernels lie below capture, and want only the extension's file, to find torch's OpenMP.
EXCEPTIONS = {("numscope/kernels/cpu/threads.py", "_C")}
# TransformerEngine has a class of the same name as torch's.
EXCEPTIONS |= {("numscope/simulation/replays.py", "_CheckpointFrame")}
PRIVATE = re.compile(r"_[A-Za-z]\w*")


def is_vars(node):
    return isinstance(node, ast.Name) and node.id == "vars"


def names_used(tree):
    """As an attribute, in an import, or as the text that getattr or a lookup in vars takes."""
    nodes = list(ast.walk(tree))
    has_vars = any(map(is_vars, nodes))
    for node in nodes:
        match node:
            case ast.Attribute(value=owner, attr=name) if getattr(owner, "id", "") != "self":
                yield name
            case ast.Import() | ast.ImportFrom():
                yield from re.findall(r"\w+", ast.unparse(node))
            case (
                ast.Call(
                    func=ast.Name("getattr" | "hasattr" | "setattr" | "patched"),
                    args=[_, ast.Constant(str(name)), *_],
                )
                | ast.Call(
                    func=ast.Attribute(attr="attrgetter" | "methodcaller"),
                    args=[ast.Constant(str(name)), *_],
                )
            ):
                yield name
            case ast.Compare() | ast.Subscript() | ast.Call() if has_vars and any(
                map(is_vars, ast.walk(node))
            ):
                yield from re.findall(r"'(\w+)'", ast.unparse(node))


def names_defined(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def test_no_other_file_uses_a_private_name_that_is_not_ours():
    trees = {
        path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
        for path in ROOT.glob("numscope/**/*.py")
    }
    torchs = {name for name in names_used(trees.pop(HOME)) if PRIVATE.fullmatch(name)}
    assert {"_C", "_dynamo", "_local_tensor", "_fsdp_flattened", "_modules"} <= torchs
    ours = {name for tree in trees.values() for name in names_defined(tree)} - torchs
    found = {
        (path, name)
        for path, tree in trees.items()
        for name in names_used(tree)
        if PRIVATE.fullmatch(name) and name not in ours | NOT_TORCHS
    }
    assert found == EXCEPTIONS, f"Reach torch's private APIs through {HOME}."


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch._C, "_current_graph_task_id"), (torch.nn.Module, "_compiled_call_impl")],
    ids=["bound at import", "used later"],
)
def test_a_missing_api_is_named_at_import(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(NumscopeError, match=f"private API that torch .* lacks .*{name}"):
        runpy.run_path(torch_private.__file__)


def test_a_missing_attribute_of_an_object_is_named_at_its_use():
    with pytest.raises(NumscopeError, match=r"private API that torch .* lacks .*_scale"):
        torch_private.scaler_scale(object())
