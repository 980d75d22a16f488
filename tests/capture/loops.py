"""Tiny models of real architectures, a training loop, and the records that they should give."""

import collections
import contextlib

import torch
from torch import nn

from numscope import capture

LINEAR_ROLES = ("input", "weight", "output", "grad_output", "grad_input", "grad_weight")
ATTENTION_ROLES = ("query", "key", "value", "probs", "output")
ATTENTION_ROLES += (*(f"grad_{role}" for role in ATTENTION_ROLES), "grad_scores")
ARCHITECTURES = ["llama", "gpt2", "deepseek_v2", "mixtral"]
VOCABULARY, EXPERTS = 64, 4
# One recipe goes the same way through a loop as the default ones, in a third of the time.
EVERY_STEP = {"every": 1, "strict": True, "recipes": ["mxfp8"]}


def tiny(architecture, attention="sdpa", reentrant=None, **options):
    """With `reentrant`, its blocks are checkpointed."""
    import transformers

    shared = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    own = {
        "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
        "llama": sizes | {"tie_word_embeddings": True},
        "mixtral": sizes | {"num_local_experts": EXPERTS},
        "deepseek_v2": sizes
        | {"num_key_value_heads": 4, "n_routed_experts": EXPERTS, "n_shared_experts": 1}
        | {"moe_intermediate_size": 16, "first_k_dense_replace": 1, "q_lora_rank": None}
        | {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8},
    }.get(architecture, sizes | {"head_dim": 8})
    config = transformers.AutoConfig.for_model(architecture, **shared, **own)
    torch.manual_seed(0)
    build = transformers.AutoModelForCausalLM.from_config
    model = build(config, attn_implementation=attention, **options).train()
    # Else GPT-2 logs a warning, which torch.compile cannot trace.
    model.loss_type = "ForCausalLM"
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def tokens(seed, rows=2, length=12):
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def language_loss(model, seed):
    batch = tokens(seed)
    return model(input_ids=batch, labels=batch).loss


def train(model, steps=2, micro_batches=2, loss_of=language_loss, autocast=None, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(steps):
        for micro_batch in range(micro_batches):
            with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
                loss = loss_of(model, step * micro_batches + micro_batch)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def inputs(seed, shape=(5, 8)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def mlp_loss(model, seed):
    return model(inputs(seed)).square().mean()


def train_mlp(model, steps=2, micro_batches=1, **options):
    train(model, steps, micro_batches, mlp_loss, **options)


@contextlib.contextmanager
def captured(model, **settings):
    """Captures every step into memory. Any failure or warning of capture fails the test."""
    sink = capture.MemorySink()
    with capture.attach(model, sink, **{"every": 1, "strict": True, **settings}) as sink.capture:
        yield sink
    assert [e for e in sink.events if e.alert or e.kind != "skipped_step"] == []


def captured_identically(build, run, **settings):
    """Runs with and without capture, checks every bit of the result, and gives the records."""
    states, settings = [], EVERY_STEP | settings
    for attached in (False, True):
        model = build()
        torch.manual_seed(1)
        with captured(model, **settings) if attached else contextlib.nullcontext() as sink:
            run(model)
        states.append([*model.state_dict().values(), torch.get_rng_state()])
    for plain, watched in zip(*states, strict=True):
        assert torch.equal(bits(plain), bits(watched))
    return sink


def bits(tensor):
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def counts_of(records):
    sites = (record.site for record in records)
    return collections.Counter(
        (s.step, s.micro_batch, s.module, s.role, s.call, s.expert) for s in sites
    )


def expected_counts(model, steps=2, micro_batches=2, calls=1, parameters=True):
    """Read off the model's structure, by other means than capture uses."""
    each_pass = []
    for name, module in model.named_modules():
        kind = type(module).__name__
        if kind in ("Linear", "Conv1D") or kind.endswith("Router"):
            each_pass += [(name, role, None) for role in LINEAR_ROLES]
        elif kind.endswith("Attention"):
            each_pass += [(name, role, None) for role in ATTENTION_ROLES]
        elif kind.endswith("Experts"):
            each_pass += 2 * [(name, role, e) for role in LINEAR_ROLES for e in range(EXPERTS)]
    counts = collections.Counter()
    for step in range(steps):
        for micro_batch in range(micro_batches):
            for call in range(calls):
                counts.update((step, micro_batch, n, role, call, e) for n, role, e in each_pass)
        for name, _ in model.named_parameters() if parameters else ():
            module = name.rpartition(".")[0]
            counts.update((step, None, module, role, 0, None) for role in ("param", "param_grad"))
    return counts


def assert_counts(records, expected):
    found = counts_of(records)
    assert not expected - found, f"missing: {sorted(expected - found, key=str)[:6]}"
    assert not found - expected, f"extra: {sorted(found - expected, key=str)[:6]}"


def every_table(sink):
    """Without what depends on the time."""
    timed = ("step_time", "tokens_per_second", "tflops")
    return {
        "tensors": [(record.site, record.summary.l2, record.errors) for record in sink.tensors],
        "scalars": [scalar for scalar in sink.scalars if scalar.name not in timed],
        "gradients": sink.gradients,
        "sensitivity": sink.sensitivity,
    }


def find(sink, module, role, **site):
    site = {"module": module, "role": role, **site}
    return [r for r in sink.tensors if all(getattr(r.site, k) == v for k, v in site.items())]


def values_of(record):
    dtype = getattr(torch, record.summary.dtype)
    return torch.from_numpy(record.raw).view(dtype).reshape(record.summary.shape)


def value(sink, module, role, **site):
    [record] = find(sink, module, role, **site)
    return values_of(record)


def steps_of(records):
    return sorted({getattr(record, "site", record).step for record in records})
