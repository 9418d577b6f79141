"""This module records a run's settings, models and method in run.json, and holds a resume to them."""

import contextlib
import hashlib
import inspect
import json
import logging
import re
from pathlib import Path
from typing import Any

from offbeat.config import Config, flatten, load_config
from offbeat.config.fields import shown
from offbeat.config.plugins import split_plugin
from offbeat.config.schema import EPISODE_KEYS
from offbeat.errors import InputError
from offbeat.runs import Run
from offbeat.runs.code import holding_from, source_hash
from offbeat.runs.files import sha256, to_json
from offbeat.runs.run import read_record
from offbeat.runs.stored_config import (
    OWN_FUNCTIONS,
    copied_method_hashes,
    differing,
    method_files,
    model_names,
    stored_form,
    under,
)

log = logging.getLogger("offbeat")

# What a resume may change: its length, where things are, and how the work fits the machine.
_MAY_CHANGE = (
    *("steps", "model", "reward", "data.train", "data.eval", "data.rollouts", "checkpoint", "log.trackers"),
    *("device", "cluster", "speed", "rollout.engine", "rollout.cache_gib"),
    *("epochs", "on_error", "eval.patience", *EPISODE_KEYS),
    *("rollout.tool_timeout", "rollout.tool_threads", "rollout.concurrency", "rollout.agent_host"),
    *("optim.micro_batch_tokens", "optim.gradient_checkpointing", "teacher.base_url", "teacher.key_env"),
)
_MOVABLE_IN_MIX = re.compile(r"data\.mix\..*\.(source(\.\w+)?|reward)")
_MODEL_FILES = (
    *("model*.safetensors", "adapter_model.safetensors", "config.json", "generation_config.json"),
    "modeling*.py",
    *("tokenizer*", "chat_template*", "*_tokens*.json", "vocab*", "merges.txt"),
)


def describe(config: Config) -> dict[str, Any]:
    """Returns the entries of run.json that a resume must match. A hash is None where it cannot be known."""
    hashes: dict[str, Any] = {key: _model_hashes(name) for key, name in model_names(config).items()}
    hashes |= {key: sha256(file) for key, file in method_files(config).items()}
    functions = {f"algorithm.{key}": getattr(config.algorithm, key) for key in OWN_FUNCTIONS}
    hashes |= {key: digest for key, fn in functions.items() if callable(fn) and (digest := _code_hash(fn))}
    return {"config": _as_json(config), "sha256": hashes}


def _as_json(config: Config) -> dict[str, Any]:
    return json.loads(to_json(stored_form(config)))


def _model_hashes(name: str) -> dict[str, str] | None:
    """Returns the hash of each file that decides what a model computes, or None if its weights are not here."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(name).expanduser()
    if not folder.is_dir():
        cached = None
        with contextlib.suppress(ValueError):  # a path is no hub id
            cached = try_to_load_from_cache(name, "config.json")
        if not isinstance(cached, str):
            return None
        folder = Path(cached).parent
    files = sorted({file for pattern in _MODEL_FILES for file in folder.glob(pattern) if file.is_file()})
    if not any(file.suffix == ".safetensors" for file in files):
        return None
    hashes = {file.name: sha256(file) for file in files}
    if (adapter := folder / "adapter_config.json").is_file():
        settings = json.loads(adapter.read_bytes())
        base = settings.pop("base_model_name_or_path")  # the base may move too
        hashes[adapter.name] = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        hashes |= {f"base/{file}": digest for file, digest in (_model_hashes(base) or {}).items()}
    return hashes


def _code_hash(function: Any) -> str | None:
    if plugin := split_plugin(function):
        return sha256(plugin[0])
    return source_hash(function) if inspect.isfunction(function) else None


def last_config(run: Run) -> Config:
    """Returns the config that a run last trained with, whatever has been done to its config.yaml since."""
    recorded = read_record(run.path).get("config")
    return load_config(recorded, {"output": str(run.path.resolve())}) if recorded else run.config


def _fixed_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that a resume must keep. Files are compared by content, so their paths are left out."""
    flat = flatten(_as_json(config))
    for key in [*method_files(config), *model_names(config)]:
        flat[key] = f"FILE.py:{plugin[1]}" if (plugin := split_plugin(flat[key])) else "PATH"
    return {
        key: value
        for key, value in flat.items()
        if not under(key, _MAY_CHANGE) and not _MOVABLE_IN_MIX.fullmatch(key)
    }


def refuse_other_settings(run: Run, before: Config, config: Config) -> None:
    old, new, in_file = _fixed_settings(before), _fixed_settings(config), _fixed_settings(run.config)
    for key in sorted(old.keys() | new.keys()):
        if old.get(key) != new.get(key):
            file = run.path / "config.yaml"
            edited = f"{file} has been edited. " if old.get(key) != in_file.get(key) else ""
            raise InputError(
                f"{edited}A resume cannot change {key} from {shown(old.get(key))} to {shown(new.get(key))}. "
                f"Put it back, or start a new run. It may change: {', '.join(_MAY_CHANGE)}."
            )


def verified(run: Run, before: Config, config: Config) -> dict[str, Any]:
    """Returns `describe(config)`, after checking that its models and method are those that the run began with."""
    record = describe(config)
    hashes, models, files = record["sha256"], model_names(config), method_files(config)
    began = read_record(run.path).get("sha256") or _unrecorded_hashes(run, before, config, hashes)
    for key, now in hashes.items():
        then = began.get(key)
        if then is None or now is None:
            if key in models and flatten(record["config"])[key] != flatten(_as_json(before))[key]:
                log.warning("Cannot tell whether %s is the %s that the run began with.", models[key], key)
        elif key in models and then != now:
            file = min(differing([then, now]))
            raise InputError(
                f"{key}={models[key]} is not the model that {run.path} began with: its {file} differs. "
                f"Point {key}= at that model or a copy of it, or start a new run."
            )
        elif then != now:
            copy = f" from its copy in {run.path / 'method'}" if key in files else ""
            raise InputError(
                f"{key}: {files.get(key, 'the function')} has changed since {run.path} began. "
                f"Restore it{copy}, or start a new run."
            )
    return record


def _unrecorded_hashes(run: Run, before: Config, config: Config, now: dict[str, Any]) -> dict[str, Any]:
    """Recovers hashes for a run that recorded none, from its method copies and from its model if still in place."""
    hashes = {
        key: now[key] if name == model_names(config)[key] else _model_hashes(name)
        for key, name in model_names(before).items()
    }
    copied = copied_method_hashes(run.path)
    for key, file in method_files(before).items():
        # Copies of files that share a name have a number added.
        names = (file.name, *(f"{file.stem}-{index}{file.suffix}" for index in range(4)))
        if copies := [copied[name] for name in names if name in copied]:
            hashes[key] = now[key] if now[key] in copies else copies[0]
    return hashes


def reward_history(
    history: list[dict[str, Any]], config: Config, step: int, hashed: bool = True
) -> list[dict[str, Any]]:
    """Returns the run's history of rewards, updated so that the config's reward holds from `step` on."""
    plain = stored_form(config)
    holders: Any = zip(
        (config, *config.data.mix.values()), (plain, *plain["data"]["mix"].values()), strict=True
    )
    reward = [
        {"fn": stored["fn"], "weight": part.weight, "sha256": _code_hash(part.fn) if hashed else None}
        | {key: stored[key] for key in ("model", "judge", "buffer", "database") if stored[key]}
        for holder, as_stored in holders
        for part, stored in zip(holder.reward or (), as_stored["reward"] or (), strict=True)
    ]
    if history and history[-1]["reward"] != reward:
        log.warning("The reward is not the one on record. run.json notes that it holds from step %d.", step)
    return holding_from(step, history, "reward", reward)
