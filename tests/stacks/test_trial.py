"""Trials of a script that trains with Megatron's wrappers, optimizers and schedules."""

import json
import os
import shutil
from multiprocessing import Pipe, get_context
from pathlib import Path
from unittest import mock

import pytest

from numscope.errors import InputError
from numscope.simulation.trial import launcher, runner
from tests.simulation.trial.scripts import contents, log_of, printed_losses
from tests.stacks import pretrain
from tests.stacks.processes import on_stack, stack_python

STEPS = 3


class ForkedLauncher(launcher.Launcher):
    """Its workers have Megatron loaded, as this process has."""

    def __init__(self):
        self._connection, other = Pipe()

        def serve():
            self._connection.close()
            launcher._Server(other).serve()

        self._process = get_context("fork").Process(target=serve)
        self._process.wait = self._process.join
        self._process.start()
        other.close()


@on_stack
def trial_in(folder, recipes, options, save_interval=1000, **settings):
    os.chdir(folder)
    os.environ["PYTHONHASHSEED"] = "0"
    shutil.copy(pretrain.__file__, "pretrain_gpt.py")
    settings |= {"arguments": [json.dumps(options), 100, save_interval], "steps": STEPS}
    with mock.patch.multiple(runner, Launcher=ForkedLauncher, POLL_SECONDS=0.02):
        result = runner.trial("pretrain_gpt.py", recipes, noise_runs=2, **settings)
    Path("pretrain_gpt.py").unlink()
    assert result.failures == (), result.failures
    return result.__class__(**vars(result) | {"folder": str(Path(result.folder).absolute())})


def assert_is_sound(result, ranks_with_loss=(0,)):
    printed = [printed_losses(result, rank) for rank in ranks_with_loss]
    expected = [sum(step) / len(step) for step in zip(*printed, strict=True)]
    # The script is ended before it prints its last loss.
    assert result.baseline_losses[:-1] == pytest.approx(expected, rel=1e-6)
    assert len(result.baseline_losses) == STEPS
    assert result.notes == ()
    for losses in (*result.noise_losses, result.recipes[0].losses):
        assert 0 < abs(losses[-1] - result.baseline_losses[-1]) < 0.05


def test_a_trial_resumes_from_megatrons_checkpoint_and_leaves_it_alone(tmp_path):
    small = {"num_layers": 1}
    first = stack_python(pretrain.__file__, json.dumps(small), 2, 2, cwd=tmp_path).stdout.split()
    before = contents(tmp_path)
    assert "checkpoints/iter_0000002/__0_0.distcp" in before
    result = trial_in(tmp_path, "te_nvfp4", small, save_interval=2)
    assert_is_sound(result)
    assert result.baseline_losses[0] < float(first[-1])
    assert "Traceback" not in log_of(result)
    assert contents(tmp_path) == before


@on_stack
def test_a_job_in_fp8_is_refused_on_the_baselines_first_step():
    with pytest.raises(InputError, match=r"quantizes it already.*--fp8-format"):
        trial_in(".", "mxfp4,te_nvfp4", {"num_layers": 1, "fp8": "hybrid"})
    [steps] = Path("numscope-trial").glob("*/*/rank-0.steps")
    assert (steps.parent.name, steps.read_bytes()) == ("baseline", b"")


@pytest.mark.thorough
def test_a_pipeline_has_its_last_stages_loss_and_one_plan(tmp_path):
    (tmp_path / "plan.yaml").write_text("layers: {decoder.layers.2.mlp.*: mxfp4}")
    options = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    result = trial_in(tmp_path, "plan.yaml", options | {"num_layers": 4}, nproc_per_node=2)
    assert_is_sound(result, ranks_with_loss=[1])


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [
        {"distributed": True, "calculate_per_token_loss": True},
        {"precision": "fp16", "optimizer": {"initial_loss_scale": 2.0**20, "hysteresis": 1}},
        {"tensor_model_parallel_size": 2, "sequence_parallel": True},
        {"num_moe_experts": 4, "moe_grouped_gemm": True, "expert_model_parallel_size": 2},
    ],
    ids=str,
)
def test_two_ranks(options, tmp_path):
    assert_is_sound(trial_in(tmp_path, "mxfp4", options, nproc_per_node=2), ranks_with_loss=[0, 1])
