"""`numscope doctor` names the installed trainers and their known trouble."""

import importlib.metadata
import sys

import pytest

from numscope.cli.doctor import doctor
from numscope.cli.doctor.trainers import find_trainers


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Make these the only installed packages, and find their trouble."""

    def install(cuda=None, **versions):
        for name, version in versions.items():
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            patch.setattr(sys, "path", [str(tmp_path)])
            return {f"{t.name} {t.version}": " ".join(t.trouble) for t in find_trainers(cuda)}

    return install


@pytest.mark.parametrize(
    ("version", "frozen", "no_yaml"),
    [
        ("0.16.0rc0", True, True),
        ("0.18.2", True, True),
        ("0.19.0", False, True),
        ("0.20.0+ab1", False, False),
    ],
)
def test_trouble_goes_by_the_version(installed, version, frozen, no_yaml):
    [trouble] = installed(megatron_core=version).values()
    assert ("first step's weights" in trouble) == frozen
    assert ("Export to a .py file" in trouble) == no_yaml


def test_a_clone_of_megatron_comes_before_the_installed_one_and_is_not_run(installed, tmp_path):
    (folder := tmp_path / "megatron" / "core").mkdir(parents=True)
    (folder / "package_info.py").write_text("MAJOR = 0\nMINOR = 9\nPATCH = 1\nraise SystemExit")
    found = installed(megatron_core="0.21.0", deepspeed="0.20.0")
    assert found.keys() == {"megatron-core 0.9.1", "deepspeed 0.20.0"}
    assert "Exports need 0.16" in found["megatron-core 0.9.1"]


@pytest.mark.parametrize(("cuda", "refused"), [("12.8", True), ("12.10", False), (None, False)])
def test_transformer_engine_has_trouble_with_what_is_beside_it(installed, cuda, refused):
    [trouble] = installed(cuda, transformer_engine="2.14.0").values()
    assert ("refuses te_block" in trouble) == refused
    assert "needs nvdlfw-inspect" in trouble


def test_the_command_prints_them(monkeypatch, capsys):
    monkeypatch.setattr("numscope.kernels.doctor.check_devices", list)
    doctor()
    assert f"torchao {importlib.metadata.version('torchao')}" in capsys.readouterr().out
