"""Five architectures that take a few milliseconds a step, and a loop to plant faults in."""

import contextlib
import tempfile
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as functional
from torch import nn

import numscope
from benchmarks import small_models
from numscope import analysis, capture
from numscope.diagnoses.judge import causes_first, from_json
from numscope.diagnoses.kinds import KINDS
from tests.processes import ROOT

WIDTH, HEADS, LENGTH, BATCH, CLASSES = 64, 4, 16, 8, small_models.CLASSES
DEFAULTS = {"watch": True, "every": 10, "recipes": [], "trigger_steps": 0, "strict": True}


class Mlp(nn.Module):
    def __init__(self, hidden=2 * WIDTH, activation=nn.GELU):
        super().__init__()
        self.fc1, self.act = nn.Linear(WIDTH, hidden), activation()
        self.fc2 = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class SwiGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    """Sends each token to `top` of four experts. `balance` is its load-balancing loss."""

    def __init__(self, top=2):
        super().__init__()
        self.top, self.router = top, nn.Linear(WIDTH, 4, bias=False)
        self.experts = nn.ModuleList(Mlp(WIDTH) for _ in range(4))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        shares = self.router(tokens).softmax(-1)
        gates, chosen = shares.topk(self.top)
        load = torch.bincount(chosen.flatten(), minlength=4) / chosen.numel()
        self.balance = 4 * (load * shares.mean(0)).sum()
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, turn = torch.where(chosen == number)
            if len(rows):
                part = expert(tokens[rows]) * gates[rows, turn, None]
                mixed.index_add_(0, rows, part.to(mixed.dtype))
        return mixed.view_as(x)


class Attention(nn.Module):
    def __init__(self, causal, fused, qk_norm):
        super().__init__()
        self.causal, self.fused, self.qk_norm = causal, fused, qk_norm
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.qk_norm:
            query, key = (functional.rms_norm(each, each.shape[-1:]) for each in (query, key))
        if self.fused:
            mixed = functional.scaled_dot_product_attention(
                query, key, value, is_causal=self.causal
            )
        else:
            scores = query @ key.mT / key.shape[-1] ** 0.5
            future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1) & self.causal
            mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ value
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, mlp, norm=nn.LayerNorm, causal=True, fused=True, qk_norm=False):
        super().__init__()
        self.attn_norm, self.attn = norm(WIDTH), Attention(causal, fused, qk_norm)
        self.mlp_norm, self.mlp = norm(WIDTH), mlp()

    def forward(self, x):
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Classifier(nn.Module):
    """Returns its loss if it is given labels, so that capture sees it."""

    def forward(self, inputs, labels=None):
        logits = self.logits(inputs)
        if labels is None:
            return logits
        return functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


class LanguageModel(Classifier):
    def __init__(self, mlp, norm=nn.LayerNorm, depth=2, **block):
        super().__init__()
        self.embed, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(*(Block(mlp, norm, **block) for _ in range(depth)))
        self.norm, self.lm_head = norm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def logits(self, tokens):
        x = self.embed(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.lm_head(self.norm(self.layers(x)))


class VisionTransformer(Classifier):
    def __init__(self, mlp=Mlp, depth=2, **block):
        super().__init__()
        self.patches, self.positions = nn.Linear(48, WIDTH), nn.Embedding(16, WIDTH)
        self.layers = nn.Sequential(*(Block(mlp, causal=False, **block) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def logits(self, images):
        x = self.patches(functional.unfold(images, 4, stride=4).mT)
        return self.head(self.norm(self.layers(x + self.positions(torch.arange(16)))).mean(1))


class ResNet(Classifier, small_models.ResNet):
    def __init__(self):
        super().__init__(channels=16)

    logits = small_models.ResNet.forward


def text_batch(generator):
    inputs, labels = small_models.text_batch(generator, False)
    return inputs[:BATCH, :LENGTH].contiguous(), labels[:BATCH, :LENGTH].contiguous()


def fixed_text(step, micro_batch, batch):
    """A `plant` for runs that depend on their exact text. The usual one differs between Pythons."""
    text = torch.tensor(list((ROOT / "LICENSE").read_bytes())).unfold(0, LENGTH + 1, 1)
    rows = text[torch.randint(len(text), (BATCH,), generator=torch.Generator().manual_seed(step))]
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def image_batch(generator):
    images, labels = small_models.image_batch(generator, False)
    return images[:BATCH], labels[:BATCH]


# Each takes the options of `Block`, such as `fused=False` or `qk_norm=True`, but for the ResNet.
ARCHITECTURES = {
    "gpt": lambda mlp=Mlp, **options: LanguageModel(mlp, **options),
    "llama": lambda mlp=SwiGlu, **options: LanguageModel(mlp, nn.RMSNorm, **options),
    "moe": lambda mlp=Experts, **options: LanguageModel(mlp, **options),
    "vit": VisionTransformer,
    "resnet": ResNet,
}


def build(architecture, seed=0, **options):
    torch.manual_seed(seed)
    return ARCHITECTURES[architecture](**options)


def train(
    model,
    steps,
    lr=2e-3,
    *,
    optimizer=None,
    seed=0,
    warm_up=0,
    micro_batches=1,
    clip=None,
    autocast=None,
    scaler=None,
    plant=None,
    extra_loss=None,
):
    """Return each step's loss. `plant(step, micro_batch, batch)` may return another batch."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr, fused=True)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    is_text = any(isinstance(module, LanguageModel) for module in model.modules())
    generator, losses = torch.Generator().manual_seed(seed), []
    rates = [group["lr"] for group in optimizer.param_groups]
    for step in range(steps):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * (step + 1) / warm_up if step < warm_up else group["lr"]
        losses.append(0.0)
        for micro_batch in range(micro_batches):
            batch = (text_batch if is_text else image_batch)(generator)
            inputs, labels = (plant and plant(step, micro_batch, batch)) or batch
            inputs = inputs if is_text else inputs.to(next(model.parameters()).dtype)
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = model(inputs, labels) / micro_batches
            scaler.scale(loss + extra_loss(model) if extra_loss else loss).backward()
            losses[-1] += loss.item()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return losses


@dataclass
class Watched:
    """After the capture has closed: its store, and the answer of `health`."""

    store: Any = None
    health: Any = None
    # The step on which each kind was first raised as an alert, while training ran.
    alerts: dict = field(default_factory=dict)

    @property
    def found(self):
        return places(self.health.diagnoses)


@contextlib.contextmanager
def alerted(model, **settings):
    """Like `watched`, but quicker: it fills a list with the diagnoses raised as alerts."""
    sink, raised = capture.MemorySink(), []
    with capture.attach(model, sink, **DEFAULTS | settings):
        yield raised
    found = [from_json(event.diagnosis) for event in sink.events if event.diagnosis]
    raised += causes_first(found, KINDS)


def places(diagnoses):
    return [(diagnosis.kind, diagnosis.module) for diagnosis in diagnoses]


@contextlib.contextmanager
def watched(model, folder=None, **settings):
    """Capture into a store, every 10th step and without recipes unless told otherwise."""
    with contextlib.nullcontext(folder) if folder else tempfile.TemporaryDirectory() as path:
        with capture.attach(model, path, **DEFAULTS | settings):
            yield (run := Watched())
        run.store = numscope.open(path)
        run.health = analysis.health(run.store, settings.get("run"))
        run.alerts = {event.kind: event.step for event in reversed(run.health.alerts)}
