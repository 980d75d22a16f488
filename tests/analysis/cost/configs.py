"""The shapes of the users' models, and a small model of each family."""

LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
DEEPSEEK_LITE = {
    "model_type": "deepseek_v2",
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1408,
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}

_DENSE = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_EXPERTS = _DENSE | {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
# On a CPU, attention is a flash kernel only if keys and values are equally wide.
_LATENT = _EXPERTS | {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
_SHAPES = {
    "llama": _DENSE | {"tie_word_embeddings": True},
    "mistral": _DENSE,
    "mixtral": _DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": _DENSE,
    "qwen2_moe": _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 80},
    "qwen3": _DENSE | {"head_dim": 32},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "mlp_only_layers": [0]},
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | {"q_lora_rank": 48, "n_group": 1, "topk_group": 1},
    "gpt2": {"vocab_size": 200, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 48}
    | {"attn_pdrop": 0.0},
}
SMALL = {kind: {"model_type": kind, **shape} for kind, shape in _SHAPES.items()}


def build(values, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**values), **options).train()
