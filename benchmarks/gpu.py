"""The Triton kernels and capture on a GPU: python -m benchmarks.gpu

It needs only torch, Triton, NumPy and transformers. With `--rehearse` it runs the same code on
tiny tensors without a GPU, where its figures mean nothing.
"""

import functools
import os
import sys
from collections.abc import Callable

import torch

from benchmarks.timing import ms, report, seconds
from numscope.capture import Capture, MemorySink
from numscope.config.settings import Settings
from numscope.formats import DEFAULT_RECIPES, parse_recipe
from numscope.kernels.casts import lower
from numscope.kernels.selection import backend_for
from numscope.schema.fingerprint import Encoding

REHEARSAL = "--rehearse" in sys.argv
DEVICE = "cpu" if REHEARSAL else "cuda"

LLAMA_3_2_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def on_device(*works: Callable[[], object], calls: int, repeats: int) -> list[float]:
    def finished(work: Callable[[], object]) -> None:
        for _ in range(calls):
            work()
        if not REHEARSAL:
            torch.cuda.synchronize()

    timed = (functools.partial(finished, work) for work in works)
    return [time / calls for time in seconds(*timed, repeats=repeats)]


def kernels() -> None:
    from numscope.kernels.gpu.backend import TritonBackend

    x = torch.randn((32, 64) if REHEARSAL else (32768, 8192), device=DEVICE).bfloat16()
    backend, target = TritonBackend(), torch.empty_like(x)
    timed = functools.partial(
        on_device, calls=1 if REHEARSAL else 10, repeats=1 if REHEARSAL else 5
    )
    copy, fingerprint = timed(lambda: target.copy_(x), lambda: backend.fingerprint(x))
    # A copy's bandwidth counts its reading and its writing.
    share = 100 * copy / 2 / fingerprint
    report("fingerprint / copy bandwidth", share, "%", at_least=60, detail=ms(fingerprint, copy))
    stats = backend.read_stats(x)
    for recipe in map(parse_recipe, DEFAULT_RECIPES):
        for axis in (-1, 0) if recipe.depends_on_axis else (-1,):
            cast = lower(recipe, axis, Encoding.BF16)
            errors, rounded = timed(
                functools.partial(backend.errors, x, stats, (cast,), stats.moments),
                functools.partial(backend.quantize, x, cast, stats.moments),
            )
            detail = f"{ms(errors)}; quantize {ms(rounded)}"
            report(f"errors of {recipe.name}, axis {axis} / copy", errors / copy, detail=detail)


def training_step() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    tiny = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = LlamaConfig(**LLAMA_3_2_1B | (tiny if REHEARSAL else {}), use_cache=False)
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config).bfloat16()
        tokens = torch.randint(config.vocab_size, (1, 16) if REHEARSAL else (4, 2048))
    optimizer, sink = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), MemorySink()

    def step(settings: Settings | None) -> None:
        with Capture([model], settings):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    cases = {
        "captured / plain step, Llama-3.2-1B, 4 × 2,048 tokens": {},
        "the same without attention": {"exclude": ("*.self_attn",)},
        "the same with recipes=[]": {"recipes": ()},
        "a step that is only watched": {"watch": True, "start_step": 1, "every": 1000},
    }
    chosen = [None, *(Settings(store=sink, strict=True, **keys) for keys in cases.values())]
    plain, *times = on_device(*(functools.partial(step, s) for s in chosen), calls=1, repeats=3)
    for (name, keys), time in zip(cases.items(), times, strict=True):
        report(name, time / plain, at_most=None if keys else 1.5, detail=ms(time, plain))
    print("Kernels that fell back to torch:", getattr(backend_for(tokens.device), "fallbacks", []))


if __name__ == "__main__":
    if REHEARSAL:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        sys.exit("There is no GPU.")
    print(
        "A rehearsal" if REHEARSAL else torch.cuda.get_device_name(), f"torch {torch.__version__}"
    )
    kernels()
    training_step()
