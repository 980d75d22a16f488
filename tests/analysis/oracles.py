"""Rounding by other people's code, and a small pretrained model to try it on."""

import collections
import math

import ml_dtypes
import numpy as np
import torch

from numscope import capture
from tests.pretrained import DISTILGPT2, load, token_batches

FORMATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "fp16": np.float16,
}
LINEAR, ATTENTION = "transformer.h.1.attn.c_proj", "transformer.h.1.attn"
STEPS, MICRO_BATCHES = 3, 2


def capture_distilgpt2(folder, run, autocast):
    """Its first two blocks. A head of 2,048 tokens keeps bfloat16 on a CPU bearable."""
    torch.manual_seed(0)
    model = load(DISTILGPT2).eval()
    model.transformer.h = model.transformer.h[:2]
    model.set_attn_implementation("eager")
    words = model.lm_head.weight.requires_grad_(False)[:2048]
    batches = iter(token_batches(DISTILGPT2, STEPS * MICRO_BATCHES, 1, 32))
    optimizer = torch.optim.SGD(model.transformer.h.parameters(), 1e-2)
    settings = {"every": 1, "raw": True, "recipes": ["mxfp8"], "strict": True}
    with capture.attach(model, folder, run, include=[LINEAR, ATTENTION], **settings) as cap:
        for _ in range(STEPS):
            for _ in range(MICRO_BATCHES):
                tokens = next(batches)
                with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                    hidden = model.transformer(tokens, use_cache=False).last_hidden_state
                logits = hidden[0, :-1].float() @ words.T
                torch.nn.functional.cross_entropy(logits, tokens[0, 1:] % 2048).backward()
                cap.flush()
            optimizer.step()
            optimizer.zero_grad()


def tensors_by_place(store, run):
    """Each as its row, with its values as `x`. A weight is there for every micro-batch."""
    found = collections.defaultdict(list)
    query = "from tensors where run = ? and role not like 'param%' order by step, execution_order"
    for row in store.sql(query, [run]).to_pylist():
        found[row["module"], row["role"]].append(row | {"x": store.tensor(row["tensor_id"])})
    return dict(found)


def distinct(tensors):
    return [t for t in tensors if t["role"] != "weight" or t["micro_batch"] == 0]


def all_values(tensors):
    return np.concatenate([t["x"].double().numpy().ravel() for t in distinct(tensors)])


def cast(scaled, name):
    """The saturated elements, and which values overflowed."""
    dtype = FORMATS[name]
    largest = float(ml_dtypes.finfo(dtype).max)
    elements = scaled.clip(-largest, largest).astype(dtype).astype(scaled.dtype)
    # Halved, a value that is near the maximum rounds as it would if there were none.
    halved = (np.abs(scaled) / 2).clip(max=largest).astype(dtype).astype(scaled.dtype)
    return elements, 2 * halved > largest


def cast_errors(x, name, amax=None, margin=0):
    """Counts and energies of a cast, under TransformerEngine's scale if given a maximum."""
    x, info = x.float().numpy().ravel(), ml_dtypes.finfo(FORMATS[name])
    scale = np.float32(float(info.max) / 2**margin) / np.float32(amax) if amax else np.float32(1)
    elements, over = cast(x * scale, name)
    y, x = (elements * (1 / scale)).astype(float), x.astype(float)
    return collections.Counter(
        nonzero=int((x != 0).sum()),
        underflows=int(((x != 0) & (y == 0)).sum()),
        overflows=int(over.sum()),
        subnormals=int(((y != 0) & (np.abs(elements) < float(info.smallest_normal))).sum()),
        signal=np.square(x).sum(),
        noise=np.square(x - y).sum(),
    )


def total(counters):
    return sum(counters, collections.Counter())


def decibels(signal, noise):
    return 10 * math.log10(signal / noise) if noise else math.inf


def mx(x, axis=-1, rule="rceil", block=32):
    """MXFP4 by torchao, in float64. Axis 0 runs down each matrix of the last two dimensions."""
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    if axis == 0:
        return mx(x.mT, -1, rule, block).mT
    rows = torch.nn.functional.pad(x, (0, -x.shape[-1] % block)).contiguous()
    element = torch.float4_e2m1fn_x2
    scales, data = to_mx(rows, element, block, ScaleCalculationMode[rule.upper()])
    return to_dtype(data, scales, element, block, torch.float32)[..., : x.shape[-1]].double()


def distance(a, b):
    """Kolmogorov and Smirnov's between magnitudes, tried at zero and each quarter of a binade."""
    edges = np.append(1e-300, np.outer(2.0 ** np.arange(-126, 128), [1, 1.25, 1.5, 1.75]))
    below = [np.searchsorted(np.sort(np.abs(x)), edges) / len(x) for x in (a, b)]
    return np.abs(below[0] - below[1]).max()
