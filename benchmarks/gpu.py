"""The Triton kernels and capture on a GPU: python -m benchmarks.gpu

It needs only torch, Triton, NumPy and transformers. With TRITON_INTERPRET=1 and `--rehearse` it
runs the same code on tiny tensors without a GPU, where its figures mean nothing.
"""

import functools
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import triton

from benchmarks.timing import ms, report, seconds
from numscope.capture import Capture, MemorySink
from numscope.config.settings import Settings
from numscope.formats import DEFAULT_RECIPES, casts_for_role, parse_recipe, parse_scheme
from numscope.kernels.backend import Work
from numscope.kernels.casts import lower
from numscope.kernels.gpu.backend import TritonBackend
from numscope.kernels.reduction import Reduction
from numscope.kernels.reference.sampling import sum_lines
from numscope.kernels.selection import backend_for
from numscope.schema.fingerprint import Encoding

REHEARSAL = "--rehearse" in sys.argv
DEVICE = "cpu" if REHEARSAL else "cuda"
ROLES = ("input", "weight", "grad_output")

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
    return [total / calls for total in seconds(*timed, repeats=repeats)]


def kernels() -> None:
    x = torch.randn((32, 64) if REHEARSAL else (32768, 8192), device=DEVICE).bfloat16()
    schemes = tuple(map(parse_scheme, DEFAULT_RECIPES))
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        start = time.perf_counter()
        backend = TritonBackend() if REHEARSAL else backend_for(x.device)
        for role in ROLES:
            Reduction(x[:256], casts_for_role(role, schemes), backend=backend).result()
        report("first use, with an empty cache", time.perf_counter() - start, "s")

    timed = functools.partial(
        on_device, calls=1 if REHEARSAL else 10, repeats=1 if REHEARSAL else 5
    )
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        own, name = x.to(dtype), str(dtype).removeprefix("torch.")
        works = [functools.partial(torch.empty_like(own).copy_, own)]
        works.append(functools.partial(backend.read_stats, own))
        roles = ROLES if dtype == torch.bfloat16 else ROLES[:1]
        for role in roles:
            casts = casts_for_role(role, schemes)
            works.append(functools.partial(Reduction, own, casts, backend=backend))
        copy, fingerprint, *errors = timed(*works)
        # A copy's bandwidth counts its reading and its writing.
        share, target = 100 * copy / 2 / fingerprint, 70 if dtype == torch.bfloat16 else None
        report(f"fingerprint / copy bandwidth, {name}", share, "%", target, None, ms(fingerprint))
        for role, own_time in zip(roles, errors, strict=True):
            report(
                f"default recipes of a {name} {role} / copy", own_time / copy, detail=ms(own_time)
            )

    plain, searched = timed(
        *(
            functools.partial(Reduction, x, casts_for_role("input", (scheme,)), backend=backend)
            for scheme in map(parse_scheme, ("nvfp4", "nvfp4:search=4over6"))
        )
    )
    report("four over six / plain NVFP4", searched / plain, at_most=2.2, detail=ms(searched, plain))

    cast = lower(parse_recipe("mxfp8"), -1, Encoding.BF16)
    copy, rounded = timed(x.clone, lambda: backend.quantize(x, cast, None))
    report("quantize to MXFP8 / copy", rounded / copy, detail=ms(rounded, copy))
    sums = x, x.mT[:64].contiguous(), 1, x[:, 0].float(), 8
    copy, fused, apart = timed(x.clone, lambda: backend.sum_lines(*sums), lambda: sum_lines(*sums))
    report("the scores' sums of an operand / copy", fused / copy, detail=ms(fused, copy))
    report(
        "the same by torch's ops / the kernel", apart / fused, at_least=1, detail=ms(apart, fused)
    )
    small, work = [x[:32, :64].clone() for _ in range(2 if REHEARSAL else 32)], Work((cast,))
    alone, together = timed(
        lambda: [backend.reduce([one], work, None) for one in small],
        lambda: backend.reduce(small, work, None),
    )
    report(
        "32 small tensors, one by one / in a batch", alone / together, detail=ms(alone, together)
    )


def training_step() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    tiny = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = LlamaConfig(**LLAMA_3_2_1B | (tiny if REHEARSAL else {}), use_cache=False)
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config).bfloat16()
        tokens = torch.randint(config.vocab_size, (1, 16) if REHEARSAL else (4, 2048))
    optimizer, sink = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), MemorySink()

    def bare_step() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def step(settings: Settings | None) -> None:
        with Capture([model], settings):
            bare_step()

    cases = {
        "captured / plain step, Llama-3.2-1B, 4 × 2,048 tokens": {},
        "the same with sensitivity=False": {"sensitivity": False},
        "the same without attention": {"exclude": ("*.self_attn",)},
        "the same with recipes=[]": {"recipes": ()},
    }
    chosen = [None, *(Settings(store=sink, strict=True, **keys) for keys in cases.values())]
    plain, *times = on_device(*(functools.partial(step, s) for s in chosen), calls=1, repeats=3)
    for (name, keys), own in zip(cases.items(), times, strict=True):
        report(name, own / plain, at_most=None if keys else 1.5, detail=ms(own, plain))
    # The first steps of a watched run also find out which tensors may wait.
    with Capture([model], Settings(store=sink, strict=True, watch=True, start_step=1, every=1000)):
        on_device(bare_step, calls=1, repeats=1)
        [own] = on_device(bare_step, calls=1, repeats=3)
    report("a step that is only watched", own / plain, detail=ms(own, plain))
    fallbacks = getattr(backend_for(tokens.device), "fallbacks", [])
    report("kernels that fell back to torch", len(fallbacks), "", at_most=0, detail=str(fallbacks))


if __name__ == "__main__":
    if REHEARSAL and not triton.knobs.runtime.interpret:
        sys.exit("A rehearsal needs TRITON_INTERPRET=1.")
    if not (REHEARSAL or torch.cuda.is_available()):
        sys.exit("There is no GPU.")
    print(
        "A rehearsal" if REHEARSAL else torch.cuda.get_device_name(), f"torch {torch.__version__}"
    )
    kernels()
    training_step()
