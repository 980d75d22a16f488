"""A script sees its own changes to files, as it would with no trial, and the user sees none."""

import shutil
import time

import pytest
import torch
from safetensors.torch import save_file

from numscope.errors import InputError
from numscope.simulation.trial import journal
from tests.processes import warm_python
from tests.simulation.trial.scripts import contents, log_of, trial_in, write_script

# Each line is tried, and then the script prints all that it can see.
CHANGES = """
torch.save(torch.ones(1), "model.pt"); show(torch.load("model.pt", mmap=True))
torch.save(obj=torch.ones(2), f=(far := Path(elsewhere, "model.pt"))); show(torch.load(far))
torch.save(torch.ones(3), "linked/model.pt"); show(torch.load("checkpoint-1/model.pt"))
torch.save(torch.ones(4), "best.pt"); show(torch.load("checkpoint-2/model.pt"))
save_file({"x": torch.ones(5)}, "model.safetensors"); show(load_file("model.safetensors"))
torch.save(torch.ones(6), "draft"); os.replace("draft", "model.pt"); show(torch.load("model.pt"))
np.save("array.npy", np.ones(2)); show(np.load("array.npy"))
np.memmap("bytes", mode="r+")[0] = 65
with open("log.txt", "a") as file: file.write("more")
open("log.txt", "x")
os.truncate("log.txt", 5); os.chmod("notes.txt", 0o600); Path("notes.txt").touch()
os.link("notes.txt", "hard"); os.remove("notes.txt"); Path("hard").write_text("through")
os.remove("notes.txt")
open("notes.txt")
open("notes.txt", "r+")
os.rename("config.txt", "config.old"); Path("config.txt").write_text("new")
shutil.copy2("config.txt", "log.txt"); shutil.move("hard", "config.old")
os.rmdir("checkpoint-1")
os.remove("checkpoint-1")
os.mkdir("checkpoint-1")
os.remove("linked"); os.symlink("checkpoint-3", "linked"); show(os.readlink("linked"))
os.makedirs("new/inner"); Path("new/inner/file").write_text("new"); os.rename("new", "newer")
os.rename("newer", "checkpoint-3")
shutil.rmtree("checkpoint-3"); os.rename("newer", "checkpoint-3")
os.remove("best.pt"); os.rename("checkpoint-2", "checkpoint-2.old")
while len(old := sorted(glob.glob("checkpoint-*"))) > 1: shutil.rmtree(old[0])
Path("checkpoint-1/model.pt").write_text("in a folder that is gone")
os.makedirs("checkpoint-1", exist_ok=True); Path("checkpoint-1/model.pt").write_text("again")
with tarfile.open("archive.tar", "w") as tar: tar.add("log.txt")
with tempfile.NamedTemporaryFile(dir=".", delete=False) as file: os.replace(file.name, "bytes")
with open(os.devnull, "w") as file: file.write("nothing")
os.chdir("checkpoint-1"); Path("../log.txt").write_text("from below"); os.chdir("..")
"""
CHANGING = f"""
import glob, shutil, tarfile, tempfile
from pathlib import Path
from safetensors.torch import load_file, save_file

elsewhere, show = sys.argv[1], lambda value: print("seen", value)
for line in {CHANGES.strip().splitlines()!r}:
    try:
        exec(line)
    except OSError as error:
        show(type(error).__name__)
    for folder, folders, names in os.walk("."):
        folders[:] = sorted(set(folders) - {{"numscope-trial"}})
        paths = [Path(folder, name) for name in sorted(names)]
        small = [p for p in paths if p.exists() and p.stat().st_size < 50]
        show((line[:20], folder, folders, paths, [p.read_bytes() for p in small]))
"""

SPAWNING = """
import multiprocessing, torch

def train():
    torch.save(model := torch.nn.Linear(2, 2), "last.pt")
    torch.optim.SGD(model.parameters()).step()

if __name__ == "__main__":
    (process := multiprocessing.get_context("spawn").Process(target=train)).start()
    process.join()
"""


def fill(folder):
    for name in ("elsewhere", "work", *(f"work/checkpoint-{n}" for n in (1, 2, 3))):
        (folder / name).mkdir(parents=True)
        torch.save(torch.zeros(1), folder / name / "model.pt")
    work = folder / "work"
    save_file({"x": torch.zeros(1)}, work / "model.safetensors")
    for name in ("log.txt", "notes.txt", "config.txt", "array.npy", "bytes", "archive.tar"):
        (work / name).write_text("old")
    (work / "linked").symlink_to("checkpoint-1")
    (work / "best.pt").symlink_to("checkpoint-2/model.pt")
    write_script(work, CHANGING, steps=1)
    return work


def seen_in(output):
    return [line for line in output.splitlines() if line.startswith("seen")]


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    """The folder, what it held before, and the result. The baseline ends the trial."""
    work = fill(folder := tmp_path_factory.mktemp("changed"))
    with (work / "train.py").open("a") as script:
        script.write("sys.exit(1)")
    before = contents(folder)
    return folder, before, trial_in(work, arguments=[folder / "elsewhere"])


def test_the_users_files_stay_as_they_were(changed):
    folder, before, _ = changed
    assert contents(folder) == before


def test_the_script_sees_what_it_would_see_with_no_trial(changed, tmp_path):
    plain = warm_python("train.py", tmp_path / "elsewhere", cwd=fill(tmp_path))
    assert len(seen_in(plain.stdout)) > 100
    assert seen_in(log_of(changed[2])) == seen_in(plain.stdout)


def test_no_copy_is_left_to_fill_the_disk(changed):
    assert list(changed[0].glob("work/numscope-trial/*/*/files")) == []


@pytest.mark.parametrize("has_checkpoint", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_no_run_resumes_from_an_earlier_runs_checkpoint(has_checkpoint, tmp_path):
    write_script(
        tmp_path,
        "if os.path.exists('last.pt'): model.load_state_dict(torch.load('last.pt'))",
        after="torch.save(model.state_dict(), 'last.pt')",
    )
    if has_checkpoint:
        shapes = {"weight": (32, 32), "bias": (32,)}
        state = {f"{n}.{key}": torch.randn(shapes[key]) for n in (0, 2) for key in shapes}
        torch.save(state, tmp_path / "last.pt")
    assert trial_in(tmp_path).recipes[0].loss_gap == 0


@pytest.mark.parametrize(
    "write", ["import io; io.FileIO('last.pt', 'w')", "import posix; posix.remove('last.pt')"]
)
def test_a_write_that_cannot_be_redirected_is_refused(write, tmp_path):
    write_script(tmp_path, write)
    (tmp_path / "last.pt").write_text("old")
    assert "A trial changes none of your files" in trial_in(tmp_path).failures[0].error
    assert (tmp_path / "last.pt").read_text() == "old"


def assert_refused_with_no_change(folder, message):
    before = contents(folder)
    with pytest.raises(InputError, match=message):
        trial_in(folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "call",
    [
        "os.system('echo saving; rm -rf check*')",
        "os.system('date >> checkpoint/last.pt')",
        "import subprocess; subprocess.run(['cp', '../train.py', 'last.pt'], cwd='checkpoint')",
    ],
)
def test_a_command_that_would_change_a_file_is_refused(call, tmp_path):
    write_script(tmp_path, call)
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint/last.pt").write_text("old")
    assert_refused_with_no_change(tmp_path, "would change checkpoint")


def test_commands_may_write_to_a_temporary_folder_which_is_then_removed(tmp_path):
    setup = """
    import tempfile
    folder = tempfile.mkdtemp(dir=".")
    status = os.system(f"cp train.py {folder}/a 2> /dev/null; mv {folder}/a {folder}/b")
    sys.exit(f"status {status}")
    """
    write_script(tmp_path, setup)
    assert "status 0" in trial_in(tmp_path).failures[0].error
    assert list(contents(tmp_path)) == ["train.py"]


@pytest.mark.thorough
def test_a_spawned_process_is_guarded_and_may_not_train(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNING)
    (tmp_path / "last.pt").write_text("old")
    assert_refused_with_no_change(tmp_path, "--nproc-per-node")


def test_a_file_that_another_program_adds_is_left_and_named(tmp_path):
    write_script(tmp_path, "os.mkdir('runs'); os.system('echo other > runs/job'); sys.exit(1)")
    [note] = trial_in(tmp_path).notes
    assert note.startswith(str(tmp_path / "runs"))
    assert (tmp_path / "runs/job").exists()


def test_a_download_stays_in_its_cache(tmp_path):
    setup = "os.environ['HF_HOME'] = 'hf'; os.makedirs('hf/hub'); open('hf/hub/weights', 'w')"
    write_script(tmp_path, f"{setup}; sys.exit(1)")
    trial_in(tmp_path)
    assert (tmp_path / "hf/hub/weights").exists()


def test_after_a_crash_only_what_the_run_wrote_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_GRACE_SECONDS", 0)
    crashed = journal.Journal(tmp_path / "numscope-trial/trial/run")
    for name in ("the run's", "written since", "moved here since"):
        crashed.note_made(str(tmp_path / name))
    for name in ("the run's", "older"):
        (tmp_path / name).touch()
    crashed.note_alive()
    time.sleep(0.05)
    (tmp_path / "written since").touch()
    shutil.move(tmp_path / "older", tmp_path / "moved here since")
    write_script(tmp_path, "sys.exit(1)")
    trial_in(tmp_path)
    assert sorted(contents(tmp_path)) == ["moved here since", "train.py", "written since"]


@pytest.mark.thorough
def test_torchs_other_writers_leave_the_users_files(tmp_path):
    setup = """
    import torch.distributed.checkpoint as dcp
    dcp.save(model.state_dict(), checkpoint_id="sharded")
    dcp.async_save(model.state_dict(), checkpoint_id="sharded").result()
    dcp.load(loaded := {"0.bias": torch.zeros(32)}, checkpoint_id="sharded")
    assert torch.equal(loaded["0.bias"], model[0].bias)
    torch.jit.save(torch.jit.script(model), "scripted.pt")
    torch.jit.trace(model, torch.ones(32)).save("traced.pt")
    torch.save(model, "legacy.pt", _use_new_zipfile_serialization=False)
    """
    write_script(tmp_path, setup)
    (tmp_path / "sharded").mkdir()
    for name in ("sharded/.metadata", "sharded/__0_0.distcp", "scripted.pt", "traced.pt"):
        (tmp_path / name).write_text("old")
    (tmp_path / "legacy.pt").write_text("old")
    before = contents(tmp_path)
    assert trial_in(tmp_path).failures == ()
    assert contents(tmp_path) == before
