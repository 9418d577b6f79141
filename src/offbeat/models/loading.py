"""Opens a model, its config and its tokenizer."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from offbeat.chat import probing
from offbeat.config import ModelSettings
from offbeat.errors import InputError
from offbeat.models import architectures, quantisation
from offbeat.models.adapters import load_adapter, merge_adapters, seeded
from offbeat.models.sources import base_of, find_file, opening, refuse_lacking
from offbeat.models.wrappers import auto_class

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_DEQUANTISED = ("mxfp4", "fp8", "bitsandbytes")  # transformers can turn these into plain weights


def load_published_config(settings: ModelSettings) -> Any:
    """Read the whole transformers config, which for a vision model holds the text model's."""
    with opening(settings) as name:
        published = transformers.AutoConfig.from_pretrained(
            base_of(name), trust_remote_code=settings.trust_remote_code
        )
    if getattr(published, "is_encoder_decoder", False):
        raise InputError(
            f"The model {settings.model} is an encoder-decoder. offbeat trains causal language models."
        )
    if (method := _quantised_with(published)) not in (None, *_DEQUANTISED):
        raise InputError(
            f"The model {settings.model} is stored quantised with {method}, which offbeat cannot train. "
            "Use the model that it was made from, with lora.base_bits=4 if memory is short."
        )
    return published


def _quantised_with(published: Any) -> str | None:
    stored = getattr(published, "quantization_config", None)
    return stored.get("quant_method", "bitsandbytes") if stored else None


def load_architecture(settings: ModelSettings) -> Any:
    """Read the transformers config of the text model, and none of its weights."""
    return load_published_config(settings).get_text_config()


def load_tokenizer(settings: ModelSettings) -> Any:
    """Load the model's tokenizer. An adapter that has none of its own takes its base's."""
    with opening(settings) as name:
        source = name if any(any(Path(name).glob(files)) for files in _TOKENIZER_FILES) else base_of(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, trust_remote_code=settings.trust_remote_code
        )
        if not tokenizer.chat_template and (file := find_file(source, "chat_template.json")):
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    probing.accept_plain_text(tokenizer)
    return tokenizer


def end_tokens_of(settings: ModelSettings, tokenizer: Any, published: Any, generation: Any) -> frozenset[int]:
    """Collect the end tokens that the tokenizer and the configs list, and those that the chat template writes."""
    listed = architectures.end_tokens(tokenizer, published, published.get_text_config(), generation)
    return listed | probing.turn_end_tokens(tokenizer, settings.chat_template_kwargs)


def load_end_tokens(settings: ModelSettings, tokenizer: Any) -> frozenset[int]:
    """Find the tokens that stop sampling, without loading any weights."""
    generation = None
    with opening(settings) as name, contextlib.suppress(OSError):  # many models have no generation config
        generation = transformers.GenerationConfig.from_pretrained(base_of(name))
    return end_tokens_of(settings, tokenizer, load_published_config(settings), generation)


def load_module(settings: ModelSettings, dtype: torch.dtype) -> Any:
    """Load a model in evaluation mode, since dropout would make the learner disagree with the sampler.

    It comes in bf16 only if it was stored so. Anything else comes in fp32, for the caller to dither.
    An adapter is merged in, unless `lora` is set, under which it goes on training.
    """
    published = load_published_config(settings)
    with opening(settings) as name, seeded(settings.seed):
        merging = base_of(name) != name and not settings.lora
        stored = published.dtype or published.get_text_config().dtype
        if settings.lora and settings.lora.base_bits and stored in (torch.bfloat16, torch.float16):
            dtype = stored  # so that they stay on the disk until each is quantised
        model = _read_weights(
            base_of(name), published, settings, dtype if stored == dtype and not merging else torch.float32
        )
        if merging and (bits := quantisation.recorded_bits(name)):
            quantisation.quantise(model, bits, torch.float32, torch.device("cpu"))
            quantisation.dequantise(model)
        if merging:
            model = merge_adapters(load_adapter(model, name))
    return model.eval().requires_grad_()


def _read_weights(name: str, published: Any, settings: ModelSettings, dtype: torch.dtype) -> Any:
    # The default attention silently ignores a soft cap.
    capped = getattr(published.get_text_config(), "attn_logit_softcapping", None)
    options, method = {}, _quantised_with(published)
    if method == "bitsandbytes":
        quantisation.bitsandbytes()
    elif method:
        kind = transformers.Mxfp4Config if method == "mxfp4" else transformers.FineGrainedFP8Config
        options["quantization_config"] = kind(dequantize=True)
    model, found = auto_class(published).from_pretrained(
        name,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=settings.trust_remote_code,
        attn_implementation="eager" if capped else None,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are named below
        **options,
    )
    refuse_lacking([*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])])
    if method == "bitsandbytes":
        model = model.dequantize(dtype)
    for weight in model.parameters() if method else ():  # MXFP4 unpacks to bf16, whatever was asked for
        weight.data = weight.data.to("cpu", dtype)
    return model


def skeleton(settings: ModelSettings) -> Any:
    """Build the model's modules with no weights."""
    published = load_published_config(settings)
    with opening(settings), torch.device("meta"):
        if not hasattr(kind := auto_class(published), "from_config"):
            return kind(published)
        return kind.from_config(published, trust_remote_code=settings.trust_remote_code)
