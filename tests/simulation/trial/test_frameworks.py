"""Trials of scripts that leave their loop and their checkpoints to a framework."""

import pytest

from numscope.errors import InputError
from tests.processes import warm_python
from tests.simulation.trial.scripts import contents, printed_losses, trial_in, write_script

pytestmark = pytest.mark.thorough

TRAINER = """
import sys, torch, transformers
from tokenizers import Tokenizer, models
from numscope import capture

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
)
tokens = torch.randint(8, (256, 16), generator=torch.Generator().manual_seed(0))
tokenizer = Tokenizer(models.WordLevel({"?": 0, sys.argv[1]: 1}, "?"))
options = transformers.TrainingArguments(
    "out", max_steps=6, save_steps=1, save_total_limit=2, logging_steps=1, use_cpu=True,
    gradient_accumulation_steps=2, learning_rate=1e-2, report_to=[], seed=len(sys.argv[1]),
)
trainer = transformers.Trainer(
    model, options, train_dataset=[{"input_ids": x, "labels": x} for x in tokens],
    processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer),
    data_collator=transformers.default_data_collator, callbacks=[capture.TrainerCallback()],
)
trainer.log = lambda logs, *_: print("\\nloss", logs.get("loss", 0))
trainer.train()
"""

LIGHTNING = """
import sys, lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(32, 32), torch.nn.Linear(32, 1)

    def training_step(self, x, index):
        loss = (self.head(self.body(x).relu()) - x[:, :1]).square().mean()
        print("\\nloss", loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)

saving = ModelCheckpoint("out", every_n_train_steps=1, save_last=True, enable_version_counter=False)
lightning.Trainer(
    accelerator="cpu", devices=int(sys.argv[1]), max_steps=6, accumulate_grad_batches=2,
    callbacks=[saving], enable_progress_bar=False,
).fit(Model(), torch.utils.data.DataLoader(torch.randn(256, 32), 8, shuffle=True))
"""


def test_the_hugging_face_trainer(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    warm_python("train.py", "earlier", cwd=tmp_path)
    before = contents(tmp_path)
    assert "out/checkpoint-5/tokenizer.json" in before
    result = trial_in(tmp_path, "mxfp8", arguments=["now"], steps=6)
    assert result.failures == ()
    assert result.baseline_losses[:5] == pytest.approx(printed_losses(result), rel=1e-4)
    assert 0 < abs(result.recipes[0].loss_gap) < 0.1
    assert contents(tmp_path) == before


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning(ranks, tmp_path):
    (tmp_path / "train.py").write_text(LIGHTNING)
    warm_python("train.py", 1, cwd=tmp_path)
    before = contents(tmp_path)
    launch = {"nproc_per_node": ranks} if ranks > 1 else {}
    result = trial_in(tmp_path, "mxfp8", arguments=[ranks], steps=6, **launch)
    assert result.failures == ()
    first = [loss for rank in range(ranks) for loss in printed_losses(result, rank)[:2]]
    assert result.baseline_losses[0] == pytest.approx(sum(first) / len(first))
    assert 0 < abs(result.recipes[0].loss_gap) < 0.1
    assert contents(tmp_path) == before


def test_lightning_may_not_start_ranks_itself(tmp_path):
    (tmp_path / "train.py").write_text(LIGHTNING)
    with pytest.raises(InputError, match="--nproc-per-node"):
        trial_in(tmp_path, arguments=[2])


def test_fsdp_with_sharded_checkpoints(tmp_path):
    setup = """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("gloo")
    fully_shard(model[0]), fully_shard(model)
    """
    write_script(tmp_path, setup, after="dcp.save(model.state_dict(), checkpoint_id='out')")
    (tmp_path / "out").mkdir()
    for name in (".metadata", "__0_0.distcp", "__1_0.distcp"):
        (tmp_path / "out" / name).write_text("old")
    before = contents(tmp_path)
    [row] = trial_in(tmp_path, "mxfp8", nproc_per_node=2).recipes
    assert 0 < abs(row.loss_gap) < 0.1
    assert 0 < row.noise < 0.1
    assert contents(tmp_path) == before
