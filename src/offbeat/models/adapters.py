"""Puts LoRA adapters into a model's text decoder, new or from a folder, and computes their updates."""

import contextlib
import functools
import importlib.util
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from offbeat.config import Lora, ModelSettings
from offbeat.errors import InputError
from offbeat.models import precision, quantisation
from offbeat.models.hardware import gathered
from offbeat.models.sources import adapter_of, opening, refuse_lacking
from offbeat.models.wrappers import decoder_name, text_parameters
from offbeat.seeds import derive_seed

log = logging.getLogger("offbeat")

# With any of these, an adapter is more than a sum B·A, which is all that the engine merges.
_VARIANTS = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "use_qalora", "use_bdlora", "velora_config", "kasa_config"),
)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "initial weights"))
        yield


def _peft() -> Any:
    if importlib.util.find_spec("bitsandbytes"):  # PEFT would import it less carefully
        quantisation.bitsandbytes()
    import peft

    return peft


def add_adapters(model: Any, settings: ModelSettings) -> Any:
    """Put fp32 adapters into `model` and freeze the rest. It returns the wrapper that saves them.

    They are the saved ones if the settings name an adapter's folder, and otherwise new.
    """
    assert settings.lora is not None
    if adapter_of(settings):
        with opening(settings) as folder:
            adapted = load_adapter(model, folder)
    else:
        adapted = _new_adapters(model, settings.lora, settings.seed)
    for name, layer in adapted_weights(model).items():
        if hasattr(layer, "parameter_name"):
            layer.forward = functools.partial(_with_merged_weight, layer, name)
    return adapted.eval()


def _new_adapters(model: Any, lora: Lora, seed: int) -> Any:
    peft = _peft()
    everything = lora.targets == ("all-linear",)
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules="all-linear" if everything else list(lora.targets),
        target_parameters=_targeted_experts(model, lora) or None,
        exclude_modules=_excluded(model),
        task_type="CAUSAL_LM",
    )
    try:
        with seeded(seed):
            return peft.get_peft_model(model, settings)
    except ValueError as error:
        layers = {
            name.split(".")[-2 if name.endswith(".weight") else -1]
            for name, weight in text_parameters(model).items()
            if weight.ndim > 1 and ".lora_" not in name and not name.endswith("bias")
        }
        raise InputError(
            f"lora.targets {list(lora.targets)} do not fit this model. It has {sorted(layers)}."
        ) from error


def _fused_experts(model: Any) -> list[str]:
    """Name the weights that stack a matrix for each expert, which are no linear layers: `experts.down_proj`."""
    stacks = (name for name, weight in text_parameters(model).items() if weight.ndim == 3)
    return sorted({found[0] for name in stacks if (found := re.search(r"\w*experts\.\w+$", name))})


def _targeted_experts(model: Any, lora: Lora) -> list[str]:
    everything = lora.targets == ("all-linear",)
    return [name for name in _fused_experts(model) if everything or _is_targeted(name, lora.targets)]


def held_targets(model: Any, lora: Lora, weights: Iterable[str]) -> tuple[str, ...]:
    """Give the targets that make just the adapters with these weights, given a model without adapters.

    They are `lora`'s own, unless those reach more fused experts. The first release reached only those that
    PEFT finds by itself: all, none, or `down_proj` alone.
    """
    layers = {name.partition(".lora_")[0].removeprefix("model.") for name in weights}
    experts = {layer for layer in layers if re.search(r"experts(\.base_layer)*$", layer)}
    # The adapters of one module's stacks wrap each other.
    held = max((1 + layer.count(".base_layer") for layer in experts), default=0)
    if held >= len({name.rpartition(".")[2] for name in _targeted_experts(model, lora)}):
        return lora.targets
    return (*sorted(layers - experts), *["experts.down_proj"] * held)


def _is_targeted(stack: str, targets: tuple[str, ...]) -> bool:
    halves = stack.endswith(".gate_up_proj") and {"gate_proj", "up_proj"} <= set(targets)
    return halves or any(f".{stack}".endswith(f".{target}") for target in targets)


def _excluded(model: Any) -> str | None:
    """Match a vision tower, and a router such as Llama 4's, which is a linear layer that returns a pair."""
    patterns = []
    if len(text_parameters(model)) < len(list(model.parameters())):
        patterns.append(rf"(?!{re.escape(decoder_name(model))}\.|(.*\.)?lm_head$).*")
    if any(isinstance(m, nn.Linear) and type(m).__name__.endswith("Router") for m in model.modules()):
        patterns.append(r".*\.router")
    return "|".join(patterns) or None


def load_adapter(model: Any, folder: str) -> Any:
    """Put a saved PEFT adapter into its base model, and return their wrapper."""
    peft = _peft()
    settings = peft.PeftConfig.from_pretrained(folder)
    settings.inference_mode = False
    with safe_open(Path(folder, "adapter_model.safetensors"), "pt") as file:
        moves = _moves_into_wrapper(model, file.offset_keys())
    if moves and hasattr(settings, "exclude_modules"):
        settings.exclude_modules = settings.exclude_modules or _excluded(model)
    for old, new in moves.items():
        if isinstance(targets := getattr(settings, "target_modules", None), set):
            settings.target_modules = {re.sub(old, new, target) for target in targets}
    adapted = peft.PeftModel(model, settings)
    renaming = {"key_mapping": moves} if moves else {}
    refuse_lacking(adapted.load_adapter(folder, "default", is_trainable=True, **renaming).missing_keys)
    return adapted


def _moves_into_wrapper(model: Any, names: list[str]) -> dict[str, str]:
    """Give the renamings that an adapter needs if it was trained on the text-only class of a vision model."""
    parts = {name.removeprefix("base_model.model.") for name in names}
    head = next((n for n, module in model.named_modules() if module is model.get_output_embeddings()), "")
    moves = {}
    if decoder_name(model) != "model" and any(re.match(r"model\.(layers|embed_tokens)\.", n) for n in parts):
        moves[r"^model\."] = f"{decoder_name(model)}."
    if head.endswith(".lm_head") and any(name.startswith("lm_head.") for name in parts):
        moves[r"^lm_head\."] = f"{head}."
    return moves


def merge_adapters(adapted: Any) -> Any:
    """Return the plain model. Tied ends are parted if either has an adapter, which must not change the other."""
    model = adapted.get_base_model()
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if any(hasattr(end, "lora_A") for end in (head, embeddings)) and head.weight is embeddings.weight:
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()


def check_adapters(model: Any, settings: ModelSettings) -> None:
    """Try `lora` on a model without weights. Refuse what cannot train, and say what large part it misses."""
    assert settings.lora is not None
    ends = {id(getattr(model.get_output_embeddings(), "weight", None))}
    ends |= {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = {n: p for n, p in text_parameters(model).items() if p.ndim > 1 and id(p) not in ends}
    if settings.lora.base_bits:
        quantised = {id(layer.weight) for layer in quantisation.quantisable(model)}
        left = {name for name, weight in matrices.items() if id(weight) not in quantised}
        _warn_if_large("lora.base_bits leaves these unquantised", left, matrices)
    if folder := adapter_of(settings):
        _check_saved(folder, settings.lora)
        return
    add_adapters(model, settings)
    if settings.lora.targets == ("all-linear",):
        _warn_if_large("LoRA leaves these frozen", set(matrices) - set(adapted_weights(model)), matrices)


def _warn_if_large(what: str, names: set[str], matrices: dict[str, nn.Parameter]) -> None:
    share = sum(matrices[name].numel() for name in names) / sum(map(torch.numel, matrices.values()))
    if share > 0.05:
        kinds = ", ".join(sorted({re.sub(r".*\.\d+\.", "", name) for name in names}))
        log.warning("%s, which are %.0f%% of the layers' weights: %s.", what, 100 * share, kinds)


def count_adapter_weights(model: Any, settings: ModelSettings) -> int:
    """Count the weights that `lora` would train, given a model without weights."""
    if folder := adapter_of(settings):
        with safe_open(Path(folder, "adapter_model.safetensors"), "pt") as file:
            return sum(
                math.prod(file.get_slice(name).get_shape()) for name in file.offset_keys() if ".lora_" in name
            )
    return add_adapters(model, settings).get_nb_trainable_parameters()[0]


def _check_saved(folder: str, lora: Lora) -> None:
    saved = json.loads(Path(folder, "adapter_config.json").read_bytes())
    unknown = [key for key in _VARIANTS if saved.get(key)] + ["bias"] * (saved.get("bias", "none") != "none")
    if saved.get("peft_type") != "LORA" or unknown:
        raise InputError(
            f"The adapter {folder} uses {', '.join(unknown) or saved.get('peft_type')}, and only plain LoRA can go "
            "on training. Merge it into its base first, or leave lora out to train every weight."
        )
    for key, own in (("rank", saved["r"]), ("alpha", saved["lora_alpha"])):
        if getattr(lora, key) not in (own, getattr(Lora(), key)):
            raise InputError(
                f"lora.{key} is {getattr(lora, key):g}, but the adapter {folder} goes on training with its own, "
                f"{own:g}. Leave lora.{key} out, or merge the adapter first with `offbeat export`."
            )
    if (bits := quantisation.recorded_bits(folder)) not in (None, lora.base_bits):
        log.warning(
            "The adapter %s was trained on a %d-bit base. To keep that, add lora.base_bits=%d.",
            folder,
            bits,
            bits,
        )


def plain_name(name: str) -> str:
    """Name a parameter as the model without adapters does."""
    return name.replace(".base_layer", "")


def adapted_weights(model: Any) -> dict[str, Any]:
    """Give each adapter layer by the plain name of the weight that it changes."""
    return {
        f"{plain_name(name)}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for name, layer in model.named_modules()
        if hasattr(layer, "lora_A")
    }


def lora_update(layer: Any) -> Tensor:
    """Return B·A · alpha / rank in fp32, laid out as the layer's own weight is."""
    if "default" not in layer.lora_A or hasattr(layer, "parameter_name"):  # an embedding, or experts
        return gathered(layer.get_delta_weight("default").detach()).float()
    a, b = (gathered(side["default"].weight.detach()).float() for side in (layer.lora_A, layer.lora_B))
    return (a.T @ b.T if layer.fan_in_fan_out else b @ a) * layer.scaling["default"]


class _Merge(torch.autograd.Function):
    """Adds an update to a frozen weight. In bf16 the sum is dithered, since rounding would hide the update."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, update: Tensor, name: str) -> Tensor:
        return precision.cast(weight.float() + update, name, weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, gradient, None


def _merged_weight(layer: Any, name: str) -> Tensor:
    return _Merge.apply(layer.get_param(), layer.get_delta_weight("default"), name)


def _with_merged_weight(layer: Any, name: str, *arguments: Any, **options: Any) -> Any:
    """Run a module that reads its weight itself, as experts do, with the update added to that weight."""
    weights, own = layer.get_base_layer()._parameters, layer.get_param()
    kept = vars(layer).get("kept_weight")
    weights[layer.parameter_name] = _merged_weight(layer, name) if kept is None else kept
    try:
        return layer.base_layer(*arguments, **options)
    finally:
        weights[layer.parameter_name] = own


def merge_experts_once(model: Any, undo: contextlib.ExitStack) -> None:
    """Keep the experts' merged weights until `undo` closes, so that decoding does not merge them for each token."""
    for name, layer in adapted_weights(model).items():
        if hasattr(layer, "parameter_name"):
            layer.kept_weight = _merged_weight(layer, name)
            undo.callback(delattr, layer, "kept_weight")
