"""Defines the Python interface."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from offbeat.commands import model_copy
from offbeat.commands.evaluate import evaluate as evaluate_model
from offbeat.commands.generate import generate as generate_texts
from offbeat.commands.load import load as load_policy
from offbeat.config import Config, load_config, merge, to_plain
from offbeat.config.tools import function_of
from offbeat.console.signals import Stop
from offbeat.errors import InputError
from offbeat.report.live import LiveReport
from offbeat.report.report import write_run_report
from offbeat.runs import Run
from offbeat.trainer import launch
from offbeat.trainer.callbacks import Callbacks
from offbeat.trainer.progress import Progress
from offbeat.usercode import job

if TYPE_CHECKING:
    from offbeat.policy import Policy


def train(
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    callbacks: Any = None,
    **settings: Any,
) -> Run:
    """Train a model. `config` is a `Config`, a dict or a YAML file, and `settings` go on top of it.

    `model` may be a loaded model, with `tokenizer=`. The run trains a copy, and leaves the object as it is.
    Each of `callbacks` may have `on_step`, `on_eval` and `on_checkpoint`, and finishes the run by returning True.

    >>> run = train(model="HuggingFaceTB/SmolLM2-135M-Instruct", data={"train": "arithmetic"}, steps=2)
    """
    if isinstance(config, Mapping) and model_copy.is_loaded(config.get("model")):
        config = dict(config)
        settings = {key: config.pop(key) for key in ("model", "tokenizer") if key in config} | settings
    listeners = Callbacks(callbacks), LiveReport()
    model = model_copy.take_loaded(settings)
    whole = load_config(config, settings)
    with job(), Stop().on_signals(at_once=True), contextlib.ExitStack() as held:
        if model:
            whole = held.enter_context(model_copy.in_run_folder(launch.with_new_output(whole), *model))
        return _finished(launch.start(whole, None, listeners), whole, callbacks)


def resume(run: Run | str | os.PathLike[str], *, callbacks: Any = None, **settings: Any) -> Run:
    """Carry on from a run's last good checkpoint. `steps=N` extends it. A path needs Python rewards again."""
    run = run if isinstance(run, Run) else Run(run)
    settings, callbacks = merge(run._functions, settings), run._callbacks if callbacks is None else callbacks
    with job(), Stop().on_signals(at_once=True):
        resumed = launch.resume(run.path, settings, None, [Callbacks(callbacks), LiveReport()])
        return _finished(resumed, load_config(run.config, settings), callbacks)


def evaluate(model_or_run: Any, *, step: int | str | None = None, **settings: Any) -> dict[str, float]:
    """Return the `eval/<set>/…` metrics of a hub model, a model folder, a loaded model or a run.

    Answers go under `output`. With a run, `model=` scores that model on the run's sets, template and reward.
    `step` chooses among a run's weights: it is a number of steps, or "best".
    """
    with _opened(model_or_run, settings) as (source, functions), job():
        metrics, folder = evaluate_model(source, merge(functions, settings), step)
    Progress().say(f"The answers are in {folder}")
    return metrics


def generate(model_or_run: Any, prompts: Any, *, step: int | str | None = None, **settings: Any) -> list[str]:
    """Answer each prompt, with a run's template, system prompt and tools. It is greedy unless given a `temperature`.

    A prompt is a text, a list of messages, or a row with the columns that the template names.
    """
    with _opened(model_or_run, settings) as (source, functions), job():
        return generate_texts(source, prompts, functions, settings, step)


def load(model_or_run: Any, *, step: int | str | None = None, **settings: Any) -> "Policy":
    """Load a model or a run for a training loop of your own. `settings` are config keys, such as `lora`.

    >>> with load("HuggingFaceTB/SmolLM2-135M-Instruct") as policy:
    ...     [samples] = policy.sample(["Name a fruit."], n=2, max_tokens=8)
    ...     loss = policy.forward_backward(samples, [1.0, -1.0], loss="grpo")
    ...     grad_norm = policy.optim_step(lr=1e-6)
    """
    with contextlib.ExitStack() as held:
        source, functions = held.enter_context(_opened(model_or_run, settings))
        if source is not model_or_run and load_config(settings).lora:
            raise InputError("An adapter must name its base's folder. Save the model, and load that folder.")
        policy = load_policy(source, functions, settings, step)
        policy.held.push(held.pop_all())
        return policy


@contextlib.contextmanager
def _opened(model_or_run: Any, settings: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Give a model's name or a run, and the run's Python functions. A loaded model is copied to a folder."""
    if model := model_copy.take_loaded({"model": model_or_run, "tokenizer": settings.pop("tokenizer", None)}):
        with model_copy.in_temporary_folder(*model) as copy:
            yield copy, {}
    else:
        yield model_or_run, model_or_run._functions if isinstance(model_or_run, Run) else {}


def _finished(run: Run, config: Config, callbacks: Any) -> Run:
    run._functions, run._callbacks = _code_in(to_plain(config, keep_functions=True)), callbacks
    write_run_report(run)
    return run


def _code_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the settings that hold Python functions, which a run folder cannot. A list is kept whole."""
    kept = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            value = _code_in(value)
        elif key in ("reward", "tools") and isinstance(value, list):
            value = (
                any(callable(item["fn"] if key == "reward" else function_of(item)) for item in value)
                and value
            )
        else:
            value = callable(value) and value
        if value not in (False, {}):
            kept[key] = value
    return kept
