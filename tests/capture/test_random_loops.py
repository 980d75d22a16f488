"""Training loops built at random from common parts, against a direct calculation."""

import dataclasses
import math
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.capture.loops import bits, captured, values_of
from tests.marks import thorough

STEPS, WIDTH, VOCABULARY = 4, 8, 16


@dataclasses.dataclass(frozen=True)
class Loop:
    seed: int
    closure: bool
    micro_batches: int
    optimizers: int
    in_backward: bool
    frozen: bool
    # The steps before which a layer is frozen, and a new one added.
    freeze_at: int | None
    add_at: int | None
    reentrant: bool | None
    scaled: bool
    overflow_at: int | None
    clip: bool
    head_chunks: int
    every: int


def random_loop(seed):
    pick = random.Random(seed).choice
    in_backward = pick([False, False, False, True])
    scaled = not in_backward and pick([False, True])
    return Loop(
        seed=seed,
        closure=not (in_backward or scaled) and pick([False, True, True]),
        micro_batches=1 if in_backward else pick([1, 2, 3]),
        optimizers=pick([1, 2, 3]),
        in_backward=in_backward,
        frozen=pick([False, True]),
        freeze_at=pick([None, 1, 2]),
        add_at=pick([None, 1, 3]),
        reentrant=pick([None, False, True]),
        scaled=scaled,
        overflow_at=pick([None, 1, 2]) if scaled else None,
        clip=not in_backward and pick([False, True]),
        head_chunks=1 if in_backward else pick([1, 1, 4]),
        every=pick([1, 2]),
    )


class Body(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.embedding, self.reentrant = nn.Embedding(VOCABULARY, WIDTH), reentrant
        self.blocks = nn.ModuleList(self.block() for _ in range(3))

    @staticmethod
    def block():
        return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            plain = self.reentrant is None
            x = x + (block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant))
        return x


class Model(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.body, self.lm_head = Body(reentrant), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        return self.lm_head(self.body(ids))


class Training:
    """Runs a loop, and notes for each step what capture should have found."""

    def __init__(self, loop):
        torch.manual_seed(loop.seed)
        self.loop, self.model = loop, Model(loop.reentrant)
        self.model.body.blocks[0].requires_grad_(not loop.frozen)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**8, enabled=loop.scaled)
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizers, self.facts = [], []
        if loop.in_backward:
            self.step_in_backward(trained)
        else:
            shares = (trained[i :: loop.optimizers] for i in range(loop.optimizers))
            self.optimizers = [torch.optim.AdamW(share, lr=0.01) for share in shares]

    def step_in_backward(self, parameters):
        for parameter in parameters:
            optimizer = torch.optim.AdamW([parameter], lr=0.01)

            def step(parameter, optimizer=optimizer):
                self.note("unclipped", [parameter])
                self.note("gradients", [parameter])
                optimizer.step()
                optimizer.zero_grad()

            parameter.register_post_accumulate_grad_hook(step)

    def run(self):
        for step in range(STEPS):
            self.change_model(step)
            self.facts.append({"weights": self.weights(), "tokens": 0})
            self.facts[-1] |= {"unclipped": {}, "gradients": {}}
            self.step(step)
            self.facts[-1]["updated"] = self.weights()

    def change_model(self, step):
        if step == self.loop.freeze_at:
            self.model.body.blocks[1].requires_grad_(False)
        if step == self.loop.add_at:
            self.model.body.blocks.append(block := Body.block())
            if self.loop.in_backward:
                self.step_in_backward(block.parameters())
            else:
                self.optimizers[-1].add_param_group({"params": list(block.parameters())})

    def step(self, step):
        loop = self.loop
        for _ in range(loop.micro_batches - 1):
            self.micro_batch(step)

        def closure():
            self.micro_batch(step)
            if not loop.in_backward:
                self.prepare_gradients()

        if loop.closure:
            self.optimizers[0].step(closure)
        else:
            closure()
        for optimizer in self.optimizers[loop.closure :]:
            self.scaler.step(optimizer)
        self.scaler.update()
        self.model.zero_grad()

    def micro_batch(self, step):
        ids = torch.randint(VOCABULARY, (torch.randint(1, 4, ()).item(), 8))
        self.facts[-1]["tokens"] += ids.numel()
        factor = math.inf if step == self.loop.overflow_at else 1

        def backward(logits, labels):
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
            self.scaler.scale(loss * factor).backward()

        if (chunks := self.loop.head_chunks) == 1:
            backward(self.model(ids), ids)
            return
        hidden = self.model.body(ids)
        cut = hidden.detach().requires_grad_()
        for part, labels in zip(cut.chunk(chunks, 1), ids.chunk(chunks, 1), strict=True):
            backward(self.model.lm_head(part), labels)
        hidden.backward(cut.grad)

    def prepare_gradients(self):
        parameters = list(self.model.parameters())
        scale = 1 if self.loop.clip else self.scaler.get_scale()
        for optimizer in self.optimizers if self.loop.clip else ():
            self.scaler.unscale_(optimizer)
        self.note("unclipped", parameters, scale)
        if self.loop.clip:
            nn.utils.clip_grad_norm_(parameters, 0.05)
        self.note("gradients", parameters, scale)

    def note(self, kind, parameters, scale=1):
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        given = (parameter for parameter in parameters if parameter.grad is not None)
        self.facts[-1][kind] |= {names[p]: p.grad / scale for p in given}

    def weights(self):
        return {name: p.detach().clone() for name, p in self.model.named_parameters()}


def norm(tensors):
    return math.sqrt(sum(tensor.double().square().sum() for tensor in tensors))


def check(loop):
    plain, training = Training(loop), None
    plain.run()
    plain_rng, training = torch.get_rng_state(), Training(loop)
    with captured(training.model, every=loop.every, watch=True, raw=True, recipes=[]) as sink:
        training.run()

    assert torch.equal(torch.get_rng_state(), plain_rng)
    for ours, theirs in zip(training.model.parameters(), plain.model.parameters(), strict=True):
        assert torch.equal(bits(ours), bits(theirs))
    assert sink.missed == []
    assert {scalar.step for scalar in sink.scalars} == set(range(STEPS))
    for step, facts in enumerate(plain.facts):
        scalars = {s.name: s.value for s in sink.scalars if s.step == step}
        assert scalars["tokens_per_second"] * scalars["step_time"] == pytest.approx(facts["tokens"])
        assert scalars.get("skipped", 0) == (step == loop.overflow_at)
        if step == loop.overflow_at:
            assert not math.isfinite(scalars["grad_norm"])
            continue
        assert scalars["grad_norm"] == pytest.approx(norm(facts["unclipped"].values()), rel=1e-5)
        if step % loop.every == 0:
            check_captured_step(loop, sink, step, facts)


def check_captured_step(loop, sink, step, facts):
    records = [record for record in sink.tensors if record.site.step == step]

    def by_name(role):
        found = [record for record in records if record.site.role == role]
        assert len({record.site.name for record in found}) == len(found)
        return {r.site.name: values_of(r) / (r.site.loss_scale or 1) for r in found}

    torch.testing.assert_close(by_name("param"), facts["weights"], rtol=0, atol=0)
    torch.testing.assert_close(by_name("param_grad"), facts["gradients"], rtol=0, atol=0)

    parts, tokens = {}, {}
    for record in records:
        site = record.site
        if site.role == "grad_weight":
            parts[site.name] = parts.get(site.name, 0) + values_of(record) / (site.loss_scale or 1)
        if site.role == "input":
            tokens[site.module] = tokens.get(site.module, 0) + site.tokens
    linear = [name for name in facts["weights"] if name.endswith(("1.weight", "lm_head.weight"))]
    wanted = {name: facts["unclipped"][name] for name in linear if name in facts["unclipped"]}
    torch.testing.assert_close(parts, wanted)
    assert tokens == {name.removesuffix(".weight"): facts["tokens"] for name in linear}
    micro_batches = {record.site.micro_batch for record in records} - {None}
    assert micro_batches == set(range(loop.micro_batches))

    pieces = {p.name: p for p in sink.gradients if (p.step, p.level) == (step, "parameter")}
    assert pieces.keys() == facts["unclipped"].keys()
    for name, piece in pieces.items():
        before, after = facts["weights"][name], facts["updated"][name]
        assert piece.grad_norm == pytest.approx(norm([facts["unclipped"][name]]), rel=1e-5)
        assert piece.weight_norm == pytest.approx(norm([before]), rel=1e-5)
        assert piece.update_norm == pytest.approx(norm([after - before]), rel=1e-5)


@pytest.mark.parametrize("seed", [*range(20), *map(thorough, range(20, 40))])
def test_a_random_loop_trains_alike_and_is_recorded_exactly(seed):
    check(random_loop(seed))


@pytest.mark.thorough
def test_many_more_random_loops():
    for seed in range(40, 500):
        check(random_loop(seed))


def test_the_random_loops_use_every_part():
    loops = [random_loop(seed) for seed in range(40)]
    for field in dataclasses.fields(Loop):
        assert len({getattr(loop, field.name) for loop in loops}) > 1, field.name
    assert any(loop.closure and loop.clip and loop.micro_batches > 1 for loop in loops)
