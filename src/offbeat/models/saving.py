"""Writes a model back in the form in which it was published."""

import contextlib
import copy
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from offbeat.chat.exporting import save_adapted_template
from offbeat.chat.prelude import TEXT_AS_PARTS
from offbeat.config import Config, ModelSettings, read_config
from offbeat.errors import InputError
from offbeat.models import precision
from offbeat.models.loading import load_tokenizer
from offbeat.models.sources import base_of, find_file, opening

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True)
class Published:
    """This holds the type in which a model came, and the parts of it that training leaves unchanged."""

    files: dict[str, bytes] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)  # mapped from the disk, so they take no memory
    dtype: torch.dtype = torch.float32
    in_fp32: frozenset[str] = frozenset()  # weights that a 16-bit model keeps wide, such as decay rates


def read_published(settings: ModelSettings, model: Any, published: Any) -> Published:
    """Read them now, since the source may be gone by the end of a run. `published` is its transformers config."""
    with opening(settings) as name:
        wanted = ["generation_config.json"]
        if published.get_text_config() is not published:
            wanted += _PROCESSOR_FILES
            wanted += ["chat_template.json"] * (find_file(name, "chat_template.jinja") is None)
        found = {file: find_file(name, file) or find_file(base_of(name), file) for file in wanted}
        quantised = getattr(published, "quantization_config", None)
        types = _tensor_types(base_of(name))
        wide = frozenset(key for key, dtype in types.items() if dtype == torch.float32)
        return Published(
            {file: path.read_bytes() for file, path in found.items() if path},
            {} if quantised else _unread_weights(base_of(name), model),
            published_dtype(name),
            wide if 2 * len(wide) < len(types) else frozenset(),
        )


def stored_dtype(name: str) -> torch.dtype:
    """Return the type that a model's config.json names, or else the one that most of its tensors have."""
    settings = json.loads(file.read_bytes()) if (file := find_file(name, "config.json")) else {}
    for part in (settings, settings.get("text_config") or {}):
        dtype = getattr(torch, str(part.get("dtype") or part.get("torch_dtype")), None)
        if isinstance(dtype, torch.dtype) and dtype in _DTYPES.values():
            return dtype
    return max(_DTYPES.values(), key=list(_tensor_types(name).values()).count)


def published_dtype(name: str) -> torch.dtype:
    """Return the type in which a model was published. An adapter has its base's, and a run its starting model's."""
    dtype, run = stored_dtype(name := base_of(name)), Path(name).parent
    if dtype == torch.float32 and Path(name).name in ("model", "best") and (run / "run.json").is_file():
        with contextlib.suppress(InputError):  # older runs wrote fp32 whatever they started from
            start = read_config(run / "config.yaml")["model"]
            if Path(start) != Path(name) and find_file(base_of(start), "config.json"):
                return published_dtype(start)
    return dtype


def _weight_files(name: str) -> Iterator[Any]:
    """Open each of a model's safetensors files in turn."""
    index = find_file(name, "model.safetensors.index.json")
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index else {"model.safetensors"}
    for path in filter(None, (find_file(name, file) for file in sorted(files))):
        with safe_open(path, "pt") as stored:
            yield stored


def _tensor_types(name: str) -> dict[str, torch.dtype | None]:
    return {
        key: _DTYPES.get(stored.get_slice(key).get_dtype())
        for stored in _weight_files(name)
        for key in stored.offset_keys()
    }


def _unread_weights(name: str, model: Any) -> dict[str, Tensor]:
    """Find the weights that transformers skips but others use, such as Qwen3.5's multi-token prediction layer."""
    skipped, own = "|".join(model._keys_to_ignore_on_load_unexpected or ()), model.state_dict()
    if not skipped:
        return {}
    return {
        key: stored.get_tensor(key)
        for stored in _weight_files(name)
        for key in stored.offset_keys()
        if re.search(skipped, key) and key not in own
    }


def save_weights(model: Any, folder: Path, published: Published, dtype: torch.dtype | None = None) -> None:
    """Write a whole model with the dithered cast, by default in the type in which it was published."""
    dtype = dtype or published.dtype
    _make_saveable(model.generation_config)
    values = {
        weight: precision.cast(weight, name, torch.float32 if name in published.in_fp32 else dtype).cpu()
        for name, weight in model.named_parameters()
    }
    parts = filter(None, (getattr(model.config, key, None) for key in model.config.sub_configs))
    with precision.holding(values), contextlib.ExitStack() as undo:
        for part in (model.config, *parts):
            undo.callback(setattr, part, "dtype", part.dtype)  # the model may go on training
            part.dtype = dtype
        model.save_pretrained(folder, state_dict=model.state_dict() | published.weights)
        model.config.dtype = dtype  # transformers has named the type of the first weight
        model.config.save_pretrained(folder)


def _make_saveable(generation: Any) -> None:
    """Clear the contradictory defaults, such as top_k without do_sample, that transformers refuses to save."""
    try:
        generation.validate(strict=True)
    except ValueError as error:
        for name in re.findall(r"^- `(\w+)`", str(error), re.MULTILINE):
            setattr(generation, name, None)


def save_companions(tokenizer: Any, folder: Path, published: Published) -> None:
    """Write the tokenizer, the chat template, the processor and the generation config."""
    if isinstance(template := tokenizer.chat_template, str) and template.startswith(TEXT_AS_PARTS):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = template.removeprefix(TEXT_AS_PARTS)
    # A processor would prefer chat_template.jinja, with the tokenizer's template, to its own.
    tokenizer.save_pretrained(folder, save_jinja_files="chat_template.json" not in published.files)
    for file, content in published.files.items():
        (folder / file).write_bytes(content)


def adapt_template(folder: Path, config: Config) -> None:
    """Make the chat template in a folder that was just saved write what the run's did."""
    settings = ModelSettings(str(folder), config.trust_remote_code)
    save_adapted_template(load_tokenizer(settings), config.data, folder)


def save_loaded(model: Any, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
    """Write a user's own model as it is, and leave the object unchanged."""
    own, model.generation_config = model.generation_config, copy.deepcopy(model.generation_config)
    try:
        _make_saveable(model.generation_config)
        model.save_pretrained(folder, state_dict=weights)
    finally:
        model.generation_config = own


def save_loaded_adapter(adapted: Any, folder: Path, base: Path) -> None:
    """Write the one adapter of a user's PeftModel, naming `base` as the model under it."""
    if list(adapted.peft_config) != ["default"]:
        raise InputError(
            f"The model has the adapters {list(adapted.peft_config)}. Pass one with a single adapter named default."
        )
    adapted.save_pretrained(folder)
    file = folder / "adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_bytes()) | {"base_model_name_or_path": str(base)}, indent=2)
    )


def copy_processor(source: str, model: Any, folder: Path) -> None:
    """Copy a vision model's processor from where the model was loaded, if that is still there."""
    for file in _PROCESSOR_FILES if source and model.config.get_text_config() is not model.config else ():
        if path := find_file(source, file):
            (folder / file).write_bytes(path.read_bytes())
