"""Reads a model's architecture from its config.json, with transformers' module names."""

from dataclasses import dataclass, replace
from typing import Literal

from numscope.analysis.cost.architecture import (
    BF16,
    FP32,
    MASK,
    Architecture,
    AttentionShape,
    Matrix,
    ModelBlock,
    Norm,
    SavedTensor,
    Split,
)
from numscope.config.model_config import ConfigSource, ModelConfig


@dataclass(frozen=True)
class Family:
    """How the models of one `model_type` differ from Llama."""

    model_class: str
    # The key that gives the query, key and value a bias. `attention_bias` gives the output one too.
    qkv_bias: Literal["never", "always", "attention_bias", "qkv_bias"] = "never"
    # Whether it reads the keys `mlp_bias` and `sliding_window`.
    mlp_bias: bool = False
    windowed: bool = False
    head_norms: bool = False
    latent: bool = False
    experts: Literal["mixtral", "qwen", "qwen_shared", "deepseek"] | None = None
    # What transformers takes if the key is left out.
    window: int | None = None
    head_dim: int | None = None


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
# Each of these activation functions is one kernel, which keeps its input.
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
    layers = tuple(_decoder_layer(config, family, index) for index in range(count))
    return Architecture(
        kind, hidden, ModelBlock((table,)), layers, ModelBlock((head,), (Norm(hidden),))
    )


def _gpt2(config: ModelConfig) -> Architecture:
    hidden, vocabulary, heads = map(config.size, ("n_embd", "vocab_size", "n_head"))
    if hidden % heads:
        raise config.refusal("n_head", f"{heads} heads do not divide n_embd, {hidden}.")
    inner, positions = config.optional_size("n_inner") or 4 * hidden, config.size("n_positions")
    norm, mask = Norm(hidden, bias=True), SavedTensor("other", hidden, dtype=MASK)
    extras = (mask, mask) * config.is_positive("resid_pdrop", 0.1)
    if config.words("activation_function") in ((), ("gelu_new",)):
        # Written out op by op, it keeps three tensors beside its input.
        extras += (SavedTensor("mlp", inner, fused=False),) * 3
    shapes: list[tuple[str, str, int, int, Split]] = [
        ("attn.c_attn", "attention", 3 * hidden, hidden, "outputs"),
        ("attn.c_proj", "attention", hidden, hidden, "inputs"),
        ("mlp.c_fc", "mlp", inner, hidden, "outputs"),
        ("mlp.c_proj", "mlp", hidden, inner, "inputs"),
    ]

    def layer(prefix: str) -> ModelBlock:
        matrices = tuple(
            Matrix((f"{prefix}.{name}",), part, outputs, inputs, split, name, bias=True)
            for name, part, outputs, inputs, split in shapes
        )
        attention = AttentionShape(f"{prefix}.attn", heads, heads, hidden // heads, hidden // heads)
        return ModelBlock(matrices, (norm, norm), attention, extras)

    tables = (
        Matrix(("transformer.wte",), "embedding", vocabulary, hidden, "outputs", None),
        Matrix(("transformer.wpe",), "embedding", positions, hidden, None, None),
    )
    tied = config.flag("tie_word_embeddings", True)
    head = Matrix(("lm_head",), "head", vocabulary, hidden, "outputs", "head", tied=tied)
    return Architecture(
        "gpt2",
        hidden,
        ModelBlock(tables, extras=(mask,) * config.is_positive("embd_pdrop", 0.1)),
        tuple(layer(f"transformer.h.{i}") for i in range(config.size("n_layer", most=MAX_LAYERS))),
        ModelBlock((head,), (norm,)),
        longest_sequence=positions,
    )


def _decoder_layer(config: ModelConfig, family: Family, index: int) -> ModelBlock:
    prefix, hidden = f"model.layers.{index}", config.size("hidden_size")
    build = _latent_attention if family.latent else _attention
    attention = build(config, family, f"{prefix}.self_attn", hidden)
    if _has_experts(config, family, index):
        mlp = _experts(config, family, f"{prefix}.mlp", hidden)
    else:
        width = config.size("intermediate_size")
        mlp = _gated_mlp(config, family, f"{prefix}.mlp", "mlp", width)
    norms = (Norm(hidden), *attention.norms, Norm(hidden))
    return ModelBlock((*attention.matrices, *mlp), norms, attention.attention)


def _attention(config: ModelConfig, family: Family, module: str, hidden: int) -> ModelBlock:
    heads = key_heads = config.size("num_attention_heads")
    # Only Llama's older files lack the key; other families would take an arbitrary default.
    if family.model_class != "LlamaForCausalLM" or config.optional_size("num_key_value_heads"):
        key_heads = config.size("num_key_value_heads")
    if heads % key_heads:
        raise config.refusal("num_key_value_heads", f"{key_heads} does not divide {heads} heads.")
    width = config.optional_size("head_dim", family.head_dim) or hidden // heads
    if not width:
        raise config.refusal("num_attention_heads", f"It is more than hidden_size, {hidden}.")
    output_bias = family.qkv_bias == "attention_bias" and config.flag("attention_bias")
    bias = output_bias or family.qkv_bias == "always"
    bias = bias or (family.qkv_bias == "qkv_bias" and config.flag("qkv_bias", True))
    matrices = [
        Matrix((f"{module}.{name}",), "attention", count * width, hidden, "outputs", "qkv", bias)
        for name, count in (("q_proj", heads), ("k_proj", key_heads), ("v_proj", key_heads))
    ]
    matrices.append(_output(module, hidden, heads * width, output_bias))
    norms = (Norm(width, heads), Norm(width, key_heads)) if family.head_norms else ()
    window = config.optional_size("sliding_window", family.window) if family.windowed else None
    attention = AttentionShape(module, heads, key_heads, width, width, window=window)
    return ModelBlock(tuple(matrices), norms, attention)


def _latent_attention(config: ModelConfig, family: Family, module: str, hidden: int) -> ModelBlock:
    keys = ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
    heads, rank, plain, rotary = map(config.size, keys)
    value, bias = config.size("v_head_dim"), config.flag("attention_bias")
    query_rank = config.optional_size("q_lora_rank", 1536)

    def down(name: str, outputs: int) -> Matrix:
        return Matrix((f"{module}.{name}",), "attention", outputs, hidden, None, "qkv", bias)

    def up(name: str, width: int, inputs: int, source: str) -> Matrix:
        return Matrix((f"{module}.{name}",), "attention", heads * width, inputs, "outputs", source)

    query = [up("q_proj", plain + rotary, hidden, "qkv")]
    if query_rank:
        query = [down("q_a_proj", query_rank), up("q_b_proj", plain + rotary, query_rank, "q")]
    matrices = (
        *query,
        down("kv_a_proj_with_mqa", rank + rotary),
        up("kv_b_proj", plain + value, rank, "kv"),
        _output(module, hidden, heads * value, bias),
    )
    norms = tuple(Norm(width) for width in (query_rank, rank) if width)
    attention = AttentionShape(module, heads, heads, plain + rotary, value, latent=rank + rotary)
    return ModelBlock(matrices, norms, attention)


def _output(module: str, hidden: int, inputs: int, bias: bool) -> Matrix:
    return Matrix((f"{module}.o_proj",), "attention", hidden, inputs, "inputs", "mixed", bias)


def _gated_mlp(
    config: ModelConfig, family: Family, module: str, part: str, width: int
) -> list[Matrix]:
    hidden, bias = config.size("hidden_size"), family.mlp_bias and config.flag("mlp_bias")
    return [
        Matrix((f"{module}.gate_proj",), part, width, hidden, "outputs", "mlp", bias),
        Matrix((f"{module}.up_proj",), part, width, hidden, "outputs", "mlp", bias),
        Matrix((f"{module}.down_proj",), part, hidden, width, "inputs", "gated", bias),
    ]


def _has_experts(config: ModelConfig, family: Family, index: int) -> bool:
    if family.experts == "deepseek":
        return index >= config.size("first_k_dense_replace", least=0)
    if family.experts in ("qwen", "qwen_shared"):
        every = config.optional_size("decoder_sparse_step") or 1
        return index not in config.numbers("mlp_only_layers") and (index + 1) % every == 0
    return family.experts is not None


def _experts(config: ModelConfig, family: Family, module: str, hidden: int) -> list[Matrix]:
    deepseek, mixtral = family.experts == "deepseek", family.experts == "mixtral"
    usual = "n_routed_experts" if deepseek else "num_local_experts" if mixtral else "num_experts"
    given = [key for key in (usual, "num_local_experts", "num_experts") if key in config.values]
    count = config.size(given[0] if given else usual)
    if others := [key for key in given if config.size(key) != count]:
        raise config.refusal(others[0], f"It differs from {given[0]}, {count}. Keep one.")
    chosen = config.size("num_experts_per_tok", most=count)
    width = config.size("intermediate_size" if mixtral else "moe_intermediate_size")
    name, part, dtype = (f"{module}.experts",), "routed_expert", FP32 if deepseek else BF16
    matrices = [
        Matrix((f"{module}.gate",), "router", count, hidden, None, "mlp", dtype=dtype),
        Matrix(name, part, 2 * width, hidden, "outputs", "sent", experts=count, rows=chosen),
        Matrix(name, part, hidden, width, "inputs", "routed", experts=count, rows=chosen),
    ]
    if deepseek and (shared := width * config.size("n_shared_experts", least=0)):
        matrices += _gated_mlp(config, family, f"{module}.shared_experts", "shared_expert", shared)
    if family.experts == "qwen_shared":
        shared = config.size("shared_expert_intermediate_size")
        matrices += _gated_mlp(config, family, f"{module}.shared_expert", "shared_expert", shared)
        matrices.append(Matrix((f"{module}.shared_expert_gate",), "router", 1, hidden, None, "mlp"))
    return matrices
