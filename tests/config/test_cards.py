"""Card files."""

import pytest

from numscope.config.cards import load_card
from numscope.errors import InputError


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("memory_gib: 80", "lacks memory_gb_per_s, tflops"),
        ("like: a100", "Unknown card 'a100'"),
        ("like: h100\nmemory_gb: 80", "line 2. Did you mean 'memory_gib'"),
        ("like: h100\nmemory_gb_per_s: 3.35", "from 20 to"),
        ("like: h100\nmemory_gb_per_s: 3,350", "no unit or comma"),
        ("like: h100\nmemory_gib: .nan", "Expected a number"),
        ("like: h100\ntflops: {fp8: 10}", "Add bf16"),
        ("like: h100\ntflops: {bf16: 5, fp8: 10, fp8_e5m2: 20}", "same kind as fp8"),
        ("like: h100\nnode_size: 0", "at least one"),
        ("- h100", "keys with values"),
    ],
)
def test_a_bad_card_file_is_explained(tmp_path, text, message):
    (path := tmp_path / "card.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_card(str(path))
