"""Tiny random models of each kind of cache."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 97
WINDOW = 8
COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    pad_token_id=0,
    bos_token_id=None,
    eos_token_id=None,
    tie_word_embeddings=False,
    initializer_range=0.15,  # so that attention is sharp, and a wrong key changes the logits
)
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=5e5,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
ALTERNATING = dict(
    head_dim=16, sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"] * 2
)
MAMBA2 = dict(mamba_n_heads=8, mamba_d_head=16, mamba_n_groups=2, mamba_d_state=8, mamba_chunk_size=8)
MLA = dict(
    num_key_value_heads=4,
    q_lora_rank=24,
    kv_lora_rank=32,
    qk_nope_head_dim=16,
    qk_rope_head_dim=8,
    v_head_dim=12,
    first_k_dense_replace=2,
    n_routed_experts=4,
    num_experts_per_tok=2,
    n_group=1,
    topk_group=1,
    moe_intermediate_size=16,
)
CONFIGS = {
    "llama": dict(rope_parameters=LLAMA3_ROPE),
    "gemma3_text": ALTERNATING,
    "deepseek_v3": MLA,
    "qwen3_next": dict(
        head_dim=16,
        layer_types=["linear_attention", "full_attention"] * 2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=12,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    ),
    "gpt2": dict(num_key_value_heads=4, n_inner=96),
    "gemma2": dict(ALTERNATING, attn_logit_softcapping=2.0, query_pre_attn_scalar=4),
    "gpt_oss": dict(ALTERNATING, num_local_experts=4, num_experts_per_tok=2),
    "falcon_h1": dict(MAMBA2, mamba_d_ssm=128),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, num_experts=1, mamba_d_state=8),
    "lfm2": dict(layer_types=["conv", "full_attention"] * 2),
    "kimi_linear": dict(
        MLA,
        layer_types=["linear_attention", "full_attention"] * 2,
        num_experts=4,
        num_experts_per_token=2,
        linear_head_dim=8,
        linear_num_heads=4,
    ),
    "gemma3n_text": dict(ALTERNATING, num_kv_shared_layers=2, vocab_size_per_layer_input=VOCABULARY),
    "mamba": dict(state_size=8, intermediate_size=128),
}
MAIN = ["llama", "gemma3_text", "deepseek_v3", "qwen3_next"]


def build(kind, attention="eager", **changes):
    config = AutoConfig.for_model(kind, **COMMON | CONFIGS.get(kind, {}) | changes)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32).eval()


# Models that no test changes.
tiny = functools.cache(build)


def prompt(*shape, seed=0):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def generate(model, ids, **options):
    """Greedy tokens, and their logits."""
    options = dict(max_new_tokens=6, do_sample=False, attention_mask=(ids != 0).long()) | options
    result = model.generate(ids, output_logits=True, return_dict_in_generate=True, **options)
    return result.sequences, torch.stack(result.logits)


def assert_same(found, expected):
    assert torch.equal(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], atol=1e-3, rtol=0)
