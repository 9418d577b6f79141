"""Finds the text decoder inside a model, which may be a wrapper that also holds a vision or audio tower."""

from typing import Any

import transformers
from torch import nn


def auto_class(published: Any) -> Any:
    """Choose the class that opens a model as it was published, where AutoModelForCausalLM may drop its tower."""
    wraps = published.get_text_config() is not published
    if wraps and type(published) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        wrapper = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(published)].__name__
        if all(name == wrapper or not name.endswith("ForCausalLM") for name in published.architectures or ()):
            return transformers.AutoModelForImageTextToText
    # The first release saved Mllama as its text model alone, which no auto class opens.
    if published.model_type == "mllama_text_model":
        return transformers.MllamaForCausalLM
    return transformers.AutoModelForCausalLM


def decoder_name(model: Any) -> str:
    """Name the module that turns token ids into final states: `model`, or `model.language_model` in a wrapper."""
    text = model.config.get_text_config()
    if text is model.config and model.base_model is not model:
        return model.base_model_prefix
    inner = [
        name
        for name, module in model.named_modules()
        if isinstance(module, transformers.PreTrainedModel) and isinstance(module.config, type(text))
    ]
    return inner[-1] if inner else ""


def text_parameters(model: Any) -> dict[str, nn.Parameter]:
    """Give the parameters of the decoder and the output layer. The rest of a wrapper never learns."""
    if model.config.get_text_config() is model.config:
        return dict(model.named_parameters())
    parts = model.get_submodule(decoder_name(model)), model.get_output_embeddings()
    used = {id(weight) for part in parts if part is not None for weight in part.parameters()}
    return {name: weight for name, weight in model.named_parameters() if id(weight) in used}
