"""The architectures that a config.json can name, with transformers' module names."""

from dataclasses import replace

from numscope.analysis.cost.architecture import (
    MASK,
    Architecture,
    Attention,
    Block,
    Matrix,
    Norm,
    Saved,
    Split,
)
from numscope.analysis.cost.decoder_layers import Family, decoder_layer
from numscope.config.model_config import ConfigSource, ModelConfig

MAX_LAYERS = 1024
FAMILIES = {
    "llama": Family("LlamaForCausalLM", qkv_bias="attention_bias", mlp_bias=True),
    "mistral": Family("MistralForCausalLM", windowed=True, window=4096),
    "mixtral": Family("MixtralForCausalLM", windowed=True, experts="mixtral"),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias="always"),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", qkv_bias="qkv_bias", experts="qwen_shared"),
    "qwen3": Family("Qwen3ForCausalLM", qkv_bias="attention_bias", head_norms=True, head_dim=128),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM", qkv_bias="attention_bias", head_norms=True, experts="qwen"
    ),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", latent=True, experts="deepseek", mlp_bias=True),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", latent=True, experts="deepseek"),
    "gpt2": Family("GPT2LMHeadModel"),
}
# Each is one kernel, which keeps its input.
_ACTIVATIONS = ("silu", "swish", "gelu", "gelu_pytorch_tanh")
_OR_A_RUN = "Capture a step of the model, and use --run."


def read_config(source: ConfigSource) -> Architecture:
    config = ModelConfig(source)
    kind = str(config.values.get("model_type") or "").strip().lower()
    if kind not in FAMILIES:
        problem = f"{kind[:80]!r} cannot be modelled exactly." if kind else "It is missing."
        raise config.refusal(
            "model_type", f"{problem} The modelled ones are {', '.join(FAMILIES)}. {_OR_A_RUN}"
        )
    family = FAMILIES[kind]
    _refuse_other_variants(config, family)
    model = _gpt2(config) if kind == "gpt2" else _decoder(config, kind, family)
    return replace(model, notes=_notes(config, family))


def _refuse_other_variants(config: ModelConfig, family: Family) -> None:
    for name in config.words("architectures"):
        if name.lower() != family.model_class.lower():
            raise config.refusal(
                "architectures",
                f"Only {family.model_class} is modelled, not {name[:80]!r}. {_OR_A_RUN}",
            )
    unmodelled = {
        "use_sliding_window": config.flag("use_sliding_window"),
        "add_cross_attention": config.flag("add_cross_attention"),
        "layer_types": set(config.words("layer_types")) - {"full_attention"},
        "moe_layer_freq": set(config.numbers("moe_layer_freq")) - {1},
        "per_layer_config": config.values.get("per_layer_config"),
        "pruned_heads": config.values.get("pruned_heads"),
        "hidden_act": set(config.words("hidden_act")) - {*_ACTIVATIONS},
        "activation_function": set(config.words("activation_function"))
        - {*_ACTIVATIONS, "gelu_new"},
    }
    for key, is_set in unmodelled.items():
        if is_set:
            value = str(config.values[key])[:80]
            raise config.refusal(key, f"A model with {value} there is not modelled. {_OR_A_RUN}")


def _notes(config: ModelConfig, family: Family) -> tuple[str, ...]:
    notes = []
    if config.values.get("auto_map"):
        notes.append(f"The model is transformers' {family.model_class}, not the code in auto_map.")
    if config.values.get("quantization_config"):
        notes.append("quantization_config describes a checkpoint, and is not used: the plan is.")
    if any(config.numbers("num_nextn_predict_layers") + config.numbers("num_mtp_layers")):
        notes.append("Multi-token prediction layers are left out, as transformers leaves them out.")
    return tuple(notes)


def _decoder(config: ModelConfig, kind: str, family: Family) -> Architecture:
    hidden, vocabulary = config.size("hidden_size"), config.size("vocab_size")
    count = config.size("num_hidden_layers", most=MAX_LAYERS)
    tied = config.flag("tie_word_embeddings")
    table = Matrix(("model.embed_tokens",), "embedding", vocabulary, hidden, "outputs", None)
    head = Matrix(("lm_head",), "head", vocabulary, hidden, "outputs", "head", tied=tied)
    layers = tuple(decoder_layer(config, family, index) for index in range(count))
    return Architecture(kind, hidden, Block((table,)), layers, Block((head,), (Norm(hidden),)))


def _gpt2(config: ModelConfig) -> Architecture:
    hidden, vocabulary, heads = map(config.size, ("n_embd", "vocab_size", "n_head"))
    if hidden % heads:
        raise config.refusal("n_head", f"{heads} heads do not divide n_embd, {hidden}.")
    inner, positions = config.optional_size("n_inner") or 4 * hidden, config.size("n_positions")
    norm, mask = Norm(hidden, bias=True), Saved("other", hidden, dtype=MASK)
    extras = (mask, mask) * config.is_positive("resid_pdrop", 0.1)
    if config.words("activation_function") in ((), ("gelu_new",)):
        # Written out op by op, it keeps three tensors beside its input.
        extras += (Saved("mlp", inner, fused=False),) * 3
    shapes: list[tuple[str, str, int, int, Split]] = [
        ("attn.c_attn", "attention", 3 * hidden, hidden, "outputs"),
        ("attn.c_proj", "attention", hidden, hidden, "inputs"),
        ("mlp.c_fc", "mlp", inner, hidden, "outputs"),
        ("mlp.c_proj", "mlp", hidden, inner, "inputs"),
    ]

    def layer(prefix: str) -> Block:
        matrices = tuple(
            Matrix((f"{prefix}.{name}",), part, outputs, inputs, split, name, bias=True)
            for name, part, outputs, inputs, split in shapes
        )
        attention = Attention(f"{prefix}.attn", heads, heads, hidden // heads, hidden // heads)
        return Block(matrices, (norm, norm), attention, extras)

    tables = (
        Matrix(("transformer.wte",), "embedding", vocabulary, hidden, "outputs", None),
        Matrix(("transformer.wpe",), "embedding", positions, hidden, None, None),
    )
    tied = config.flag("tie_word_embeddings", True)
    head = Matrix(("lm_head",), "head", vocabulary, hidden, "outputs", "head", tied=tied)
    return Architecture(
        "gpt2",
        hidden,
        Block(tables, extras=(mask,) * config.is_positive("embd_pdrop", 0.1)),
        tuple(layer(f"transformer.h.{i}") for i in range(config.size("n_layer", most=MAX_LAYERS))),
        Block((head,), (norm,)),
        longest_sequence=positions,
    )
