"""Tiny random models of today's families, with the layer pattern and the wrapper in which they are published."""

import tiny
import torch
import transformers

TEXT = tiny.SHAPE | {"vocab_size": 64, "num_hidden_layers": 4, "max_position_embeddings": 1024}
TEXT |= {"bos_token_id": 1, "eos_token_id": tiny.END, "pad_token_id": None, "initializer_range": 0.05}
EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
CONVOLUTIONS = {"layer_types": ["conv", "conv", "full_attention", "conv"]}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 8}
FAMILIES = {
    "qwen3_5": DELTA | MROPE,
    "qwen3_5_moe": DELTA | MROPE | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": CONVOLUTIONS | {"block_auto_adjust_ff_dim": False, "conv_bias": True},
    "lfm2_moe": CONVOLUTIONS | EXPERTS | {"num_dense_layers": 1},
    "gemma3": WINDOWS | {"query_pre_attn_scalar": 16},
    "gemma4": WINDOWS
    | {"global_head_dim": 16, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 64, "pad_token_id": 0},
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": EXPERTS | {"head_dim": 16},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_WRAPPER = {"vision_config": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}}
QWEN_WRAPPER["vision_config"] |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}
WRAPPERS = {
    "qwen3_5": QWEN_WRAPPER,
    "qwen3_5_moe": QWEN_WRAPPER,
    "gemma3": {"vision_config": TOWER | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
    },
}


def model(kind, wrapped=True, **changes):
    text, loader = TEXT | FAMILIES[kind] | changes, transformers.AutoModelForCausalLM
    if kind in WRAPPERS:
        architecture = transformers.AutoConfig.for_model(kind, text_config=text, **WRAPPERS[kind])
        if wrapped:
            loader = transformers.AutoModelForImageTextToText
        else:
            architecture = architecture.text_config
    else:
        architecture = transformers.AutoConfig.for_model(kind, **text)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        built = loader.from_config(architecture, attn_implementation="eager").eval()
        for name, weight in built.named_parameters():
            if name.endswith("A_log"):  # a fresh layer forgets within a token, which would hide a wrong state
                weight.data.uniform_(-5, -1)
            elif name.endswith(("sinks", "conv.bias")):
                weight.data.normal_()
    return built


def save(folder, kind):
    model(kind).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
