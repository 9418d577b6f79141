"""Tiny random vision-language models, in their published wrappers."""

import json

import tiny
import torch
import transformers

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}

# Each kind has the settings of its text model, of its tower, and of the wrapper.
KINDS = {
    "qwen3_5": (
        {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], **_DELTA}
        | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}},
        _QWEN_TOWER | {"num_position_embeddings": 4},
        {},
    ),
    "gemma3": (
        {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        _TOWER,
        {"mm_tokens_per_image": 4},
    ),
    "mistral3": ({"model_type": "mistral", "head_dim": 8}, _TOWER | {"model_type": "pixtral"}, {}),
    "qwen2_5_vl": ({"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}, _QWEN_TOWER, {}),
    "idefics3": ({"model_type": "llama", "pad_token_id": 0}, _TOWER, {}),
    "llama4": (
        {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2},
        _TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        {},
    ),
}
PROCESSOR = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 8, "width": 8}}


def model(kind):
    text, tower, wrapper = KINDS[kind]
    common = {"vocab_size": len(tiny.VOCABULARY), "num_hidden_layers": 2, "max_position_embeddings": 1024}
    common |= {"bos_token_id": 1, "eos_token_id": tiny.END, "pad_token_id": None, "initializer_range": 0.15}
    published = transformers.AutoConfig.for_model(
        kind, text_config=common | tiny.SHAPE | text, vision_config=dict(tower), **wrapper
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForImageTextToText.from_config(published).eval()


def save(folder, kind):
    model(kind).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return str(folder)
