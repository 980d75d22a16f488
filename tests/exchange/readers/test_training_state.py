"""An optimizer's state is never imported as the model."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

from tests.exchange.reading import scanned
from tests.records import rows


def trained(optimizer_class, **options):
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = optimizer_class(model.parameters(), lr=0.1, **options)

    def closure():
        loss = model(torch.ones(3)).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return model, optimizer


def test_moments_are_left_out_when_the_models_key_is_net(source, imported):
    model, optimizer = trained(torch.optim.AdamW)
    torch.save({"net": model.state_dict(), "optimizer": optimizer.state_dict()}, source / "a.pt")
    result, store = imported()
    assert rows(store, "select name, role from tensors") == [("net.weight", "weight")]
    assert [s.reason for s in result.skipped] == ["only the model is imported, not 'optimizer'"]


@pytest.mark.parametrize("name", ["Adagrad", "ASGD", "Rprop", "LBFGS", "Adafactor", "Muon"])
def test_any_optimizer_is_known_under_any_key_at_any_depth(source, name):
    model, optimizer = trained(getattr(torch.optim, name))
    content = {"state": {"G": model.state_dict(), "solvers": [{"x": optimizer.state_dict()}]}}
    torch.save(content, source / "a.pt")
    assert list(scanned(source)[0]) == ["state.G.weight"]


@pytest.mark.parametrize("key", ["opt", "g_opt", "optimizer_D", "opt_state", "optim_g", "ema_rng"])
def test_state_of_an_unknown_shape_is_known_by_its_key(source, key):
    weights = {"fc.weight": torch.ones(2, 2)}
    torch.save({"net": weights, key: {"m": dict(weights)}}, source / "a.pt")
    assert list(scanned(source)[0]) == ["net.fc.weight"]


def test_flattened_moments_are_known_by_their_names(source):
    names = ["fc.weight", "adam.state.0.exp_avg", "adam.state.0.step", "fc.weight.momentum_buffer"]
    save_file({name: torch.ones(2, 2) for name in names}, source / "a.safetensors")
    assert list(scanned(source)[0]) == ["fc.weight"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoints_optimizer_is_known_under_any_key(source):
    weights, state = get_state_dict(*trained(torch.optim.Adagrad))
    dcp.save({"net": weights, "solver": state}, checkpoint_id=source, no_dist=True)
    assert list(scanned(source)[0]) == ["net.weight"]


def test_modules_with_similar_names_are_kept(source):
    names = ["opt.fc.weight", "opt_proj.weight", "optimus.weight", "state.weight", "scaler.mean"]
    torch.save({name: torch.ones(2, 2) for name in names}, source / "a.pt")
    assert scanned(source)[0].keys() == set(names)


def test_settings_under_the_key_model_do_not_hide_the_weights(source):
    content = {"model": {"layers": 2}, "quantized": False, "net": {"weight": torch.ones(2, 2)}}
    torch.save(content, source / "a.pt")
    assert list(scanned(source)[0]) == ["net.weight"]
