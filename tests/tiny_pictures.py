"""Tiny vision models that can be shown pictures, with their real processors and special tokens."""

import json

import numpy as np
import tiny
import tiny_vision
import torch
import transformers
from PIL import Image

_QWEN = {"image_token": "<|image_pad|>", "boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>"}
_QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 16, "max_pixels": 1024}
_SIGLIP = {"size": {"height": 8, "width": 8}}
_TILES = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}

# Each kind has its special tokens, what its template writes for a picture, and its processors' settings.
KINDS = {
    "idefics3": (
        {"image_token": "<image>", "fake": "<fake_token_around_image>", "end": "<end_of_utterance>"},
        "<image>",
        {"image_processor_type": "Idefics3ImageProcessor", **_TILES},
        {"image_seq_len": 1},
    ),
    "qwen3_5": (_QWEN, "<|vision_start|><|image_pad|><|vision_end|>", _QWEN_PIXELS | {"patch_size": 16}, {}),
    "qwen2_5_vl": (
        _QWEN,
        "<|vision_start|><|image_pad|><|vision_end|>",
        _QWEN_PIXELS | {"patch_size": 14},
        {},
    ),
    "gemma3": (
        {"image_token": "<soft>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", **_SIGLIP},
        {"image_seq_length": 4},
    ),
    "mistral3": (
        {"image_token": "[IMG]", "next": "[IMG_BREAK]", "end": "[IMG_END]"},
        "[IMG]",
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 24}, "patch_size": 4},
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
}
for _kind in ("qwen3_5", "qwen2_5_vl"):
    KINDS[_kind][2]["max_pixels"] = 12 * (2 * KINDS[_kind][2]["patch_size"]) ** 2

PLACEHOLDER = len(tiny.VOCABULARY)
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'PICTURE' }}{% endfor %}{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save(folder, kind):
    tokens, written, pixels, settings = KINDS[kind]
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("PICTURE", written)
    tokenizer.save_pretrained(folder)
    if kind.startswith("gemma"):
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"extra_special_tokens": tokens}))
    published = tiny_vision.model(kind).config
    published.image_token_id, published.text_config.vocab_size = PLACEHOLDER, len(tokenizer)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(published)
        for name, weight in model.named_parameters():  # fresh towers say next to nothing, and Gemma's nothing
            if weight.ndim > 1 and not any(
                part in name for part in ("language_model", "text_model", "lm_head")
            ):
                weight.data.normal_(std=0.7 * weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return str(folder)


def picture(seed, size=(96, 64)):
    cells = np.random.default_rng(seed).integers(0, 256, (2, 3, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.NEAREST)
