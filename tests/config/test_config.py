import codecs

import pytest

import numscope
from numscope.config.settings import load_settings
from numscope.config.values import Numbers
from numscope.errors import InputError

CLEAN = """\
run: café
every: 1000
strict: true
raw_budget: 2000000
recipes:
  - mxfp4:block=16
  - name: e3m4
    exponent_bits: 3
    mantissa_bits: 4
    rule: floor
layers:
  "*.MLP.*":
    recipes: [e3m4, fp8]
    roles: [input]
    steps: [0, 10-20, 500-]
"""


def load(tmp_path, content, **arguments):
    path = tmp_path / "numscope.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_settings(path, arguments)


@pytest.mark.quick
def test_a_file_gives_the_same_settings_as_python(tmp_path):
    own = numscope.define_recipe("e3m4", exponent_bits=3, mantissa_bits=4, rule="floor")
    section = {"recipes": [own, "fp8"], "roles": ["input"], "steps": [0, "10-20", "500-"]}
    given = {"run": "café", "every": 1000, "strict": True, "raw_budget": 2_000_000}
    given |= {"recipes": ["mxfp4:block=16", own], "layers": {"*.MLP.*": section}}
    settings = load(tmp_path, CLEAN)
    assert settings == load_settings(None, given)
    assert settings.layers["*.MLP.*"].steps == Numbers(((0, 0), (10, 20), (500, None)))


@pytest.mark.quick
@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\t").replace("\t\texponent", "\t  exponent")
        .replace("\t\tmantissa", "\t  mantissa").replace("\t\trule", "\t  rule"),
        CLEAN.replace("every: 1000", "Every:\t1e3  "),
        CLEAN.replace("1000\n", "'1_000'\n").replace("2000000", "2 MB"),
        CLEAN.replace("true", "Yes").replace("[input]", "Input"),
        CLEAN.replace("[e3m4, fp8]", "E3M4, FP8"),
        CLEAN.replace("[0, 10-20, 500-]", "0, 10 - 20, 500-"),
        f"---\n# A comment.\n{CLEAN}store:\n",
    ],
)  # fmt: skip
def test_files_as_people_save_them(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, CLEAN)


@pytest.mark.quick
def test_arguments_win_and_the_environment_names_the_file(tmp_path, monkeypatch):
    assert load(tmp_path, "run: no\nevery: 010", every=None).run == "no"
    monkeypatch.setenv("NUMSCOPE_CONFIG", str(tmp_path / "numscope.yaml"))
    assert [load_settings(None, given).every for given in ({}, {"every": 5})] == [10, 5]


LAUGHS = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 8)}]\n"
    for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "run: a\nevry: 1",
            r"Unknown key 'evry' in .*numscope.yaml, line 2\. Did you mean 'every'",
        ),
        (CLEAN.replace("roles:", "role:"), r"line 14\. Did you mean 'roles'"),
        (CLEAN.replace("mxfp4:", "mxfp-4:"), r"line 6: Unknown recipe 'mxfp-4'\. Did you mean"),
        (CLEAN.replace("    mantissa_bits: 4\n", ""), "line 7: .* needs the key mantissa_bits"),
        ("\nevery: 1e-3", r"every in .*line 2: Expected a whole number, not '1e-3'"),
        ("every: 0", "line 1: Input should be greater than or equal to 1"),
        ("raw_budget: 1,5GB", "such as 500MB"),
        ("ranks: 3-1", "range such as 10-20"),
        ("strict: maybe", "strict in .*line 1"),
        ("every: 1\nevery: 2", "line 2: 'every' is given twice"),
        ("include: [*.mlp.*]", "line 1, is not valid YAML.*in quotes"),
        ("- every", "must hold keys with values"),
        ("run: caf\xe9".encode("latin-1"), "line 1, is not UTF-8"),
        ("run: " + "[" * 100_000, "nests more than 16 deep"),
        (LAUGHS, "Use fewer aliases"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)
