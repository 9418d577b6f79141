"""Opens a model and its tokenizer, from the hub or a folder, with a clear message when that fails."""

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
from offbeat.models.architectures import end_tokens
from offbeat.models.hardware import gathered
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
        yield str(folder.resolve()) if folder.is_dir() else name  # an adapter records it as its base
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
    """Read the transformers config of the text model, and none of its weights."""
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


def load_end_tokens(config: Config, tokenizer: Any) -> frozenset[int]:
    """Find the tokens that stop sampling, without loading any weights."""
    sources = [tokenizer, load_architecture(config)]
    with _opening(config) as name, contextlib.suppress(OSError):  # many models have no generation config
        sources.append(transformers.GenerationConfig.from_pretrained(base_of(name)))
    return end_tokens(*sources)


def load_module(config: Config, dtype: torch.dtype) -> Any:
    """Load a model in evaluation mode, since dropout would make the learner disagree with the sampler.

    It comes in bf16 only if it was stored so. Anything else comes in fp32, for the caller to dither.
    """
    architecture = load_architecture(config)
    # The default attention silently ignores a soft cap.
    capped = getattr(architecture, "attn_logit_softcapping", None)
    with _opening(config) as name, _seeded(config.seed):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            base_of(name),
            dtype=dtype if architecture.dtype == dtype and base_of(name) == name else torch.float32,
            use_safetensors=True,
            trust_remote_code=config.trust_remote_code,
            attn_implementation="eager" if capped else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are named below
        )
        _refuse_lacking([*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])])
        if base_of(name) != name:
            model = _with_adapter(model, name)
    return model.eval().requires_grad_()


def _with_adapter(model: Any, folder: str) -> Any:
    import peft

    adapted = peft.PeftModel(model, peft.PeftConfig.from_pretrained(folder))
    _refuse_lacking(adapted.load_adapter(folder, "default").missing_keys)
    return adapted.merge_and_unload()


def _refuse_lacking(names: list[str]) -> None:
    if names:
        listed = ", ".join(sorted(names)[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
        raise ValueError(
            f"its files lack these weights, or hold them in another shape, so they would be random: {listed}. "
            "Download or save the whole model again."
        )


def lora_update(layer: Any) -> torch.Tensor:
    """Return B·A · alpha / rank in fp32, laid out as the layer's own weight is."""
    if "default" not in layer.lora_A:  # an embedding
        return gathered(layer.get_delta_weight("default")).float()
    a, b = (gathered(side["default"].weight.detach()).float() for side in (layer.lora_A, layer.lora_B))
    return (a.T @ b.T if layer.fan_in_fan_out else b @ a) * layer.scaling["default"]


def base_of(name: str) -> str:
    """Name the model under an adapter, such as a LoRA run's `model/`. Any other is its own base."""
    adapter = Path(name, "adapter_config.json")
    if not adapter.is_file():
        return name
    if not adapter.with_name("adapter_model.safetensors").is_file():
        raise OSError("no file named adapter_model.safetensors")
    return json.loads(adapter.read_text())["base_model_name_or_path"]


def skeleton(config: Config, architecture: Any) -> Any:
    """Build the model's modules with no weights."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            architecture, trust_remote_code=config.trust_remote_code
        )


def add_adapters(model: Any, lora: Lora, seed: int) -> Any:
    """Put fp32 LoRA adapters into `model` and freeze the rest. It returns the wrapper that saves them."""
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
    """Clear the contradictory defaults, such as top_k without do_sample, that transformers refuses to save."""
    try:
        generation.validate(strict=True)
    except ValueError as error:
        for name in re.findall(r"^- `(\w+)`", str(error), re.MULTILINE):
            setattr(generation, name, None)
