"""Architectures that train from scratch in half a minute, for the benchmarks of verdicts."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as functional
from torch import Tensor, nn

from numscope.cli.demo.model import ByteLlama
from numscope.cli.demo.training import TEXT

WIDTH, HEADS, STEPS = 128, 4, 300
LENGTH, SEQUENCES = 64, 16
SIDE, PATCH, CLASSES, IMAGES = 16, 4, 32, 64
HELD_OUT_BATCHES = 32

Batch = tuple[Tensor, Tensor]


class Mlp(nn.Module):
    def __init__(self, hidden: int = 4 * WIDTH, relu: bool = False) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        x = self.fc1(x)
        return self.fc2(x.relu() if self.relu else functional.gelu(x))


class Experts(nn.Module):
    """Sends each token to two of four experts."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, 4, bias=False)
        self.experts = nn.ModuleList(Mlp(2 * WIDTH) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        gates, chosen = self.router(tokens).softmax(-1).topk(2)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, turn = torch.where(chosen == number)
            mixed.index_add_(0, rows, expert(tokens[rows]) * gates[rows, turn, None])
        return mixed.view_as(x)


class Attention(nn.Module):
    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, mlp: nn.Module, causal: bool = True) -> None:
        super().__init__()
        self.attn_norm, self.attn = nn.LayerNorm(WIDTH), Attention(causal)
        self.mlp_norm, self.mlp = nn.LayerNorm(WIDTH), mlp

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Gpt(nn.Module):
    def __init__(self, depth: int, make_mlp: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(*(Block(make_mlp()) for _ in range(depth)))
        self.norm, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.lm_head(self.norm(self.layers(x)))


class VisionTransformer(nn.Module):
    def __init__(self, depth: int, make_mlp: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.patches = nn.Linear(3 * PATCH**2, WIDTH)
        self.positions = nn.Embedding((SIDE // PATCH) ** 2, WIDTH)
        self.layers = nn.Sequential(*(Block(make_mlp(), causal=False) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(functional.unfold(images, PATCH, stride=PATCH).mT)
        x = x + self.positions(torch.arange(x.shape[1]))
        return self.head(self.norm(self.layers(x)).mean(1))


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.norm1, self.norm2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(x, 2)
        return (x + self.norm2(self.conv2(self.norm1(self.conv1(x)).relu()))).relu()


class ResNet(nn.Module):
    """Its ReLUs and pooling switch gradients on and off, which smooth activations never do."""

    def __init__(self, channels: int = 32) -> None:
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, channels, 3, padding=1), nn.BatchNorm2d(channels)
        self.layers = nn.Sequential(*(ResidualBlock(channels) for _ in range(3)))
        self.head = nn.Linear(4 * channels, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.layers(self.norm(self.stem(images)).relu()).flatten(1))


class MixerBlock(nn.Module):
    def __init__(self, patches: int) -> None:
        super().__init__()
        self.token_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.tokens, self.mlp = nn.Linear(patches, patches), Mlp(2 * WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.tokens(self.token_norm(x).mT).mT
        return x + self.mlp(self.mlp_norm(x))


class Mixer(nn.Module):
    """An MLP-Mixer: a linear layer across the patches takes the place of attention."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Linear(3 * PATCH**2, WIDTH)
        self.layers = nn.Sequential(*(MixerBlock((SIDE // PATCH) ** 2) for _ in range(3)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(functional.unfold(images, PATCH, stride=PATCH).mT)
        return self.head(self.norm(self.layers(x)).mean(1))


class GatedBlock(nn.Module):
    """A gated causal convolution, with its norm after the sum."""

    def __init__(self, reach: int) -> None:
        super().__init__()
        self.reach, self.norm = reach, nn.LayerNorm(WIDTH)
        self.conv, self.proj = nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        earlier = functional.pad(x, (0, 0, self.reach, -self.reach))
        return self.norm(x + self.proj(functional.glu(self.conv(torch.cat([earlier, x], -1)))))


class GatedConvolutions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.layers = nn.Sequential(*(GatedBlock(2**depth) for depth in range(3)))
        self.lm_head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lm_head(self.layers(self.embed(tokens)))


class FromTransformers(nn.Module):
    """One of Hugging Face's architectures, with random weights."""

    def __init__(self, auto_class: str, kind: str, **options: object) -> None:
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(kind, **options)
        self.net = getattr(transformers, auto_class).from_config(config)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs).logits


def language_model(kind: str, **options: object) -> Callable[[], nn.Module]:
    options |= {"vocab_size": 256, "hidden_size": WIDTH, "max_position_embeddings": LENGTH}
    options |= {"num_hidden_layers": 2, "num_attention_heads": HEADS, "tie_word_embeddings": False}
    return lambda: FromTransformers("AutoModelForCausalLM", kind, use_cache=False, **options)


def swin() -> nn.Module:
    options = {"image_size": SIDE, "patch_size": PATCH, "window_size": 2, "num_labels": CLASSES}
    options |= {"embed_dim": 64, "depths": [2, 2], "num_heads": [2, 4], "drop_path_rate": 0.0}
    return FromTransformers("AutoModelForImageClassification", "swin", **options)


_BYTES = torch.tensor(list(TEXT.encode()))
# Every tenth page of 1,024 bytes is held out.
_PAGES = _BYTES[: len(_BYTES) // 1024 * 1024].view(-1, 1024)
_IS_HELD_OUT = torch.arange(len(_PAGES)) % 10 == 0
_PATTERNS = functional.interpolate(
    torch.randn(CLASSES, 3, 5, 5, generator=torch.Generator().manual_seed(0)),
    SIDE + 4,
    mode="bilinear",
)


def text_batch(generator: torch.Generator, held_out: bool) -> Batch:
    windows = _PAGES[held_out == _IS_HELD_OUT].flatten().unfold(0, LENGTH + 1, 1)
    chosen = windows[torch.randint(len(windows), (SEQUENCES,), generator=generator)]
    return chosen[:, :-1], chosen[:, 1:]


def image_batch(generator: torch.Generator, held_out: bool) -> Batch:
    """Each class is a smooth pattern, shifted at random and under heavy noise."""
    labels = torch.randint(CLASSES, (IMAGES,), generator=generator)
    shifts = torch.randint(5, (2, IMAGES), generator=generator)
    crops = _PATTERNS.unfold(2, SIDE, 1).unfold(3, SIDE, 1)[labels, :, shifts[0], shifts[1]]
    return (crops + 3 * torch.randn(crops.shape, generator=generator)) / 3, labels


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    draw: Callable[[torch.Generator, bool], Batch]
    learning_rate: float
    head: str

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return self.build()

    def batches(self, seed: int, count: int, held_out: bool = False) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(seed)
        return (self.draw(generator, held_out) for _ in range(count))

    def train(self, model: nn.Module, seed: int, steps: int = STEPS) -> None:
        optimizer = torch.optim.AdamW(model.parameters(), self.learning_rate, fused=True)
        # Up, then down to zero. At a constant rate, the last steps' noise would hide a gap.
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / (STEPS // 10), 1) * (1 - step / STEPS)
        )
        for batch in self.batches(seed, steps):
            batch_loss(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    def held_out_loss(self, model: nn.Module) -> float:
        with torch.no_grad():
            batches = self.batches(-1, HELD_OUT_BATCHES, held_out=True)
            return sum(batch_loss(model, batch).item() for batch in batches) / HELD_OUT_BATCHES


def batch_loss(model: nn.Module, batch: Batch) -> Tensor:
    return functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


_RELU_MLP = functools.partial(Mlp, relu=True)
ARCHITECTURES = {
    "gpt": Architecture(lambda: Gpt(3, Mlp), text_batch, 2e-3, "lm_head"),
    "llama": Architecture(ByteLlama, text_batch, 2e-3, "lm_head"),
    "moe": Architecture(lambda: Gpt(2, Experts), text_batch, 2e-3, "lm_head"),
    "vit": Architecture(lambda: VisionTransformer(3, Mlp), image_batch, 1e-3, "head"),
    "resnet": Architecture(ResNet, image_batch, 3e-3, "head"),
    "mixer": Architecture(Mixer, image_batch, 1e-3, "head"),
    "gated": Architecture(GatedConvolutions, text_batch, 2e-3, "lm_head"),
    "relu_gpt": Architecture(lambda: Gpt(2, _RELU_MLP), text_batch, 2e-3, "lm_head"),
    "relu_vit": Architecture(lambda: VisionTransformer(2, _RELU_MLP), image_batch, 1e-3, "head"),
    "neox": Architecture(
        language_model("gpt_neox", intermediate_size=4 * WIDTH), text_batch, 2e-3, "net.lm_head"
    ),
    "opt": Architecture(
        language_model("opt", ffn_dim=4 * WIDTH, dropout=0.0), text_batch, 2e-3, "net.lm_head"
    ),
    "swin": Architecture(swin, image_batch, 1e-3, "net.classifier"),
}
