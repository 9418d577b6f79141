"""Writes a model that was loaded in Python to a folder, from which a run, its workers and a resume all read it."""

import contextlib
import dataclasses
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offbeat.config import Config, ModelSettings
from offbeat.errors import InputError
from offbeat.runs.files import remove
from offbeat.runs.run import is_run
from offbeat.runs.writer import STARTING_MODEL


def is_loaded(model: Any) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(model, "state_dict")


def take_loaded(settings: dict[str, Any]) -> tuple[Any, Any] | None:
    """Remove a loaded `model` and its `tokenizer` from some settings, and return them."""
    tokenizer = settings.pop("tokenizer", None)
    if is_loaded(settings.get("model")):
        return settings.pop("model"), tokenizer
    if tokenizer is not None:
        raise InputError("tokenizer= goes with a loaded model. A hub id or a folder brings its own.")
    return None


@contextlib.contextmanager
def in_run_folder(config: Config, model: Any, tokenizer: Any) -> Iterator[Config]:
    """Give the config of a new run that starts from a copy of `model`. A run that never starts leaves nothing."""
    output = Path(str(config.output))
    folder, existed = output / STARTING_MODEL, output.exists()
    if folder.exists():
        raise InputError(f"{output} exists and is not an empty folder. Choose another output.")
    try:
        _save(model, tokenizer, folder.resolve())
        yield dataclasses.replace(config, model=str(folder))
    finally:
        if not is_run(output):
            remove(folder if existed else output)


@contextlib.contextmanager
def in_temporary_folder(model: Any, tokenizer: Any) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="offbeat-") as folder:
        _save(model, tokenizer, Path(folder))
        yield folder


def _save(model: Any, tokenizer: Any, folder: Path) -> None:
    import transformers

    from offbeat.models import load_tokenizer, saving

    transformers.logging.disable_progress_bar()
    source = os.fspath(model.config.name_or_path)
    if tokenizer is None and not source:
        raise InputError("This model was not loaded from a hub id or a folder, so pass its tokenizer= too.")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise InputError(
            f"tokenizer= must be a loaded tokenizer or processor, not {type(tokenizer).__name__}."
        )
    tokenizer = load_tokenizer(ModelSettings(source)) if tokenizer is None else tokenizer
    if hasattr(model, "get_base_model"):  # a PeftModel, whose base may have changed since it was loaded
        plain = {
            re.sub(r"\.(base_layer|original_module)\b", "", name): weight
            for name, weight in model.get_base_model().state_dict().items()
            if not re.search(r"\.(lora_|modules_to_save\.)", name)
        }
        saving.save_loaded(model.get_base_model(), folder / "base", plain)
        saving.save_loaded_adapter(model, folder, base=folder / "base")
    else:
        saving.save_loaded(model, folder)
    saving.copy_processor(source, model, folder)
    saving.save_companions(tokenizer, folder, saving.Published())
