"""One layer of a Llama-like model, from its config.json."""

from dataclasses import dataclass
from typing import Literal

from numscope.analysis.cost.architecture import BF16, FP32, Attention, Block, Matrix, Norm
from numscope.config.model_config import ModelConfig


@dataclass(frozen=True)
class Family:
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


def decoder_layer(config: ModelConfig, family: Family, index: int) -> Block:
    prefix, hidden = f"model.layers.{index}", config.size("hidden_size")
    build = _latent_attention if family.latent else _attention
    attention = build(config, family, f"{prefix}.self_attn", hidden)
    if _has_experts(config, family, index):
        mlp = _experts(config, family, f"{prefix}.mlp", hidden)
    else:
        width = config.size("intermediate_size")
        mlp = _gated_mlp(config, family, f"{prefix}.mlp", "mlp", width)
    norms = (Norm(hidden), *attention.norms, Norm(hidden))
    return Block((*attention.matrices, *mlp), norms, attention.attention)


def _attention(config: ModelConfig, family: Family, module: str, hidden: int) -> Block:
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
    attention = Attention(module, heads, key_heads, width, width, window=window)
    return Block(tuple(matrices), norms, attention)


def _latent_attention(config: ModelConfig, family: Family, module: str, hidden: int) -> Block:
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
    attention = Attention(module, heads, heads, plain + rotary, value, latent=rank + rotary)
    return Block(matrices, norms, attention)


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
