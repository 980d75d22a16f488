"""Rules of the layout that import-linter and ruff do not check."""

import ast
import re
from collections import Counter

import pytest

from tests.processes import ROOT

pytestmark = pytest.mark.quick

SOURCES = sorted(ROOT.glob("numscope/**/*.py"))


def test_no_folder_has_more_than_fifteen_source_files():
    counts = Counter(path.parent for path in SOURCES)
    assert {folder: count for folder, count in counts.items() if count > 15} == {}


def test_no_module_imports_a_private_name_of_ours():
    imported = [
        f"{path}: {alias.name}"
        for path in SOURCES
        if re.search(r"import (\([^)]*|.*)\b_", text := path.read_text("utf-8"))
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("numscope")
        for alias in node.names
        if alias.name.startswith("_") and not alias.name.endswith("__")
    ]
    assert imported == []
