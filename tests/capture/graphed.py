"""Loops that train with CUDA graphs, on any device that has them or stands in for them."""

import torch
from torch import nn


def model_on(device):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    return nn.Sequential(nn.Linear(8, 16), body, nn.Linear(16, 4)).to(device)


def train(model, graphed, steps=4, log=lambda **_: None):
    """Run step 0 eagerly, and the others with `graphed` in a graph."""
    device = model[0].weight.device
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.zeros(32, 8, device=device)

    def passes():
        (loss := model(x).square().mean()).backward()
        return loss.detach()

    def update():
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    def step():
        loss = passes()
        update()
        return loss

    parts = {"passes": passes, "update": update, "step": step}
    for number in range(steps):
        if number == 1 and graphed == "body":
            sample = torch.full((32, 16), torch.nan, device=device, requires_grad=True)
            torch.cuda.make_graphed_callables(model[1], (sample,))
        elif number == 1 and graphed:
            parts[graphed] = recorded(parts[graphed])
        x.copy_(torch.randn(32, 8, generator=torch.Generator().manual_seed(number)))
        if graphed == "step":
            loss = parts["step"]()
        else:
            loss = parts["passes"]()
            parts["update"]()
        log(loss=loss)
    return list(model.parameters())


def recorded(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()
    return lambda: graph.replay() or result


EVERY_LAYER = {"0", "1.0", "1.2", "2"}
# For each part that a graph may hold, the layers that it hides.
HIDDEN = {"body": {"1.0", "1.2"}, "passes": EVERY_LAYER, "step": EVERY_LAYER, "update": set()}


def check(sink, graphed):
    """Check the records of four steps, all of which were to be captured and watched."""
    hidden, later = HIDDEN[graphed], (1, 2, 3)
    misses = [miss for miss in sink.missed if miss.module]
    assert {(m.step, m.module) for m in misses} == {(s, name) for s in later for name in hidden}
    assert all("inside a CUDA graph" in miss.message for miss in sink.missed)
    no_gradients = [miss.step for miss in sink.missed if miss.role == "param_grad"]
    assert no_gradients == (list(later) if graphed in ("step", "update") else [])
    scored = {(row.step, row.micro_batch, row.module) for row in sink.sensitivity}
    seen = {(step, 0, name) for step in later for name in EVERY_LAYER - hidden}
    assert scored == seen | {(0, 0, name) for name in EVERY_LAYER}
    assert [scalar.step for scalar in sink.scalars if scalar.name == "loss"] == [0, 1, 2, 3]
    assert {event.kind for event in sink.events} - {"no_records"} == {"graph_not_captured"}
