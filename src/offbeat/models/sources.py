"""Finds a model's files, on the hub or in a folder, with a clear message when that fails."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import transformers

from offbeat.config import ModelSettings
from offbeat.errors import InputError


@contextlib.contextmanager
def opening(settings: ModelSettings) -> Iterator[str]:
    """Give the hub id or the absolute folder of the model, and explain whatever is raised meanwhile."""
    name = settings.model
    if not name:
        raise InputError("No model is named. Add model=HuggingFaceTB/SmolLM2-135M-Instruct, or a folder.")
    folder = Path(name).expanduser()
    if not folder.is_dir() and (run := folder.parent).joinpath("run.json").is_file():
        raise InputError(
            f"model: the run {run} has no {folder.name}/. Finish it with `offbeat resume {run}`, or write its "
            f"newest weights to a folder with `offbeat export {run} DIR`."
        )
    if not folder.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(f"model: there is no folder {name}.")
    transformers.logging.disable_progress_bar()
    # It logs every retry when there is no network.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        yield str(folder.resolve()) if folder.is_dir() else name  # an adapter records it as its base
    except InputError:
        raise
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


def base_of(name: str) -> str:
    """Name the model under an adapter, such as a LoRA run's `model/`. Any other is its own base."""
    adapter = Path(name, "adapter_config.json")
    if not adapter.is_file():
        return name
    if not adapter.with_name("adapter_model.safetensors").is_file():
        raise OSError("no file named adapter_model.safetensors")
    base = json.loads(adapter.read_text()).get("base_model_name_or_path")
    if not base or (base.startswith((".", "/")) and not Path(base).is_dir()):
        raise InputError(
            f"The adapter {name} has lost its base model ({base or 'it names none'}). "
            f"Set base_model_name_or_path in {adapter} to the base's hub id or folder."
        )
    return base


def adapter_of(settings: ModelSettings) -> str | None:
    """Return the folder of the model if it is an adapter."""
    if settings.model is None:
        return None
    with opening(settings) as name:
        return name if base_of(name) != name else None


def find_file(name: str, file: str) -> Path | None:
    """Find a file that a model may lack, and download it if the model is on the hub."""
    with contextlib.suppress(OSError):
        if found := transformers.utils.cached_file(name, file):
            return Path(found)
    return None


def refuse_lacking(names: list[str]) -> None:
    if names:
        listed = ", ".join(sorted(names)[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
        raise ValueError(
            f"its files lack these weights, or hold them in another shape, so they would be random: {listed}. "
            "Download or save the whole model again."
        )
