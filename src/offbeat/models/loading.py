"""Open a model and its tokenizer, from the hub or a folder, with a clear message when that fails."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from offbeat.config import Config, Lora
from offbeat.errors import InputError
from offbeat.seeds import derive_seed


@contextlib.contextmanager
def _opening(config: Config) -> Iterator[str]:
    name = config.model
    if not name:
        raise InputError("No model is named. Add model=HuggingFaceTB/SmolLM2-135M-Instruct, or a folder.")
    folder = Path(name).expanduser()
    if not folder.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(f"model: there is no folder {name}.")
    transformers.logging.disable_progress_bar()
    # It logs every retry when there is no network.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        yield str(folder) if folder.is_dir() else name
    except Exception as error:
        raise InputError(_explain(name, folder.is_dir(), error)) from error


def _explain(name: str, is_folder: bool, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    if "trust_remote_code" in str(error):
        return f"The model {name} needs to run its own code. If you trust it, add trust_remote_code=true."
    if "safetensors" in cause and "file named" in cause:
        return (
            f"The model {name} has no safetensors weights, and offbeat does not unpickle. Convert them first."
        )
    if not is_folder and any(
        word in cause.lower() for word in ("connect", "offline", "client has been closed")
    ):
        return (
            f"The model {name} is not on this machine, and the Hugging Face hub cannot be reached. "
            "Connect once to download it, or set model= to a folder that holds it."
        )
    return f"Cannot open the model {name}: {cause}"


def load_architecture(config: Config) -> Any:
    """The model's transformers config; no weights are read."""
    with _opening(config) as name:
        architecture = transformers.AutoConfig.from_pretrained(
            base_of(name), trust_remote_code=config.trust_remote_code
        )
    if getattr(architecture, "is_encoder_decoder", False):
        raise InputError(
            f"The model {config.model} is an encoder-decoder. offbeat trains causal language models."
        )
    return architecture.get_text_config()


def load_tokenizer(config: Config) -> Any:
    with _opening(config) as name:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=config.trust_remote_code)


def load_model(config: Config, dtype: torch.dtype) -> Any:
    """In evaluation mode, where it stays: dropout would make the learner disagree with the sampler."""
    # The default attention silently ignores a soft cap.
    capped = getattr(load_architecture(config), "attn_logit_softcapping", None)
    with _opening(config) as name, _seeded(config.seed):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            base_of(name),
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=config.trust_remote_code,
            attn_implementation="eager" if capped else None,
        )
        if base_of(name) != name:
            import peft

            model = peft.PeftModel.from_pretrained(model, name).merge_and_unload()
    return model.eval().requires_grad_()


def base_of(name: str) -> str:
    """The model under an adapter, such as a LoRA run's `model/`. Any other model is its own base."""
    adapter = Path(name, "adapter_config.json")
    if not adapter.is_file():
        return name
    if not adapter.with_name("adapter_model.safetensors").is_file():
        raise OSError("no file named adapter_model.safetensors")
    return json.loads(adapter.read_text())["base_model_name_or_path"]


def add_adapters(model: Any, lora: Lora, seed: int) -> Any:
    """Put fp32 LoRA adapters into `model` and freeze the rest. Returns the wrapper that can save them."""
    import peft

    targets = "all-linear" if lora.targets == ("all-linear",) else list(lora.targets)
    settings = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, task_type="CAUSAL_LM"
    )
    try:
        with _seeded(seed):
            return peft.get_peft_model(model, settings).eval()
    except ValueError as error:
        layers = {
            name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)
        }
        raise InputError(f"lora.targets {targets} do not fit this model. It has {sorted(layers)}.") from error


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "initial weights"))
        yield


def make_saveable(generation: Any) -> None:
    """transformers opens defaults that contradict each other, such as top_k without do_sample, but won't save them."""
    try:
        generation.validate(strict=True)
    except ValueError as error:
        for name in re.findall(r"^- `(\w+)`", str(error), re.MULTILINE):
            setattr(generation, name, None)


def end_tokens(*sources: Any) -> frozenset[int]:
    """Of a tokenizer and a model's configs together: chat models often list more than their tokenizer does."""
    ends: set[int] = set()
    for source in sources:
        ids = getattr(source, "eos_token_id", None)
        ends.update([] if ids is None else [ids] if isinstance(ids, int) else ids)
    return frozenset(ends)


def context_length(architecture: Any) -> int | None:
    return getattr(architecture, "max_position_embeddings", None)


def prompt_limit(architecture: Any, max_tokens: int, key: str = "rollout.max_tokens") -> int | None:
    """The longest prompt that leaves room for a whole completion."""
    context = context_length(architecture)
    if context is not None and max_tokens >= context:
        raise InputError(
            f"{key} is {max_tokens}, but the model's whole context is {context} tokens. Lower it."
        )
    return None if context is None else context - max_tokens
