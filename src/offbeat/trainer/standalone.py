"""These jobs use a model without training it: they evaluate, sample to a file, serve, and export."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offbeat.config import Config, ModelSettings, SamplerSettings, load_config, to_plain
from offbeat.data import load_data
from offbeat.data.split import on_training_data
from offbeat.errors import InputError
from offbeat.formats.lines import rollout_lines
from offbeat.inputs.reading import data_hash, open_inputs, require, training_data_marks
from offbeat.records import Batch
from offbeat.rewards import Scorer
from offbeat.runs import Run, picture_files
from offbeat.runs.files import replacing, to_json, write_file, write_lines
from offbeat.runs.run import is_run, read_record
from offbeat.runs.writer import refuse_existing, unused_folder
from offbeat.trainer.shipping import model_card
from offbeat.trainer.weights import Step, Weights

if TYPE_CHECKING:
    from offbeat.rollouts.runner import RolloutRunner


@contextlib.contextmanager
def runner_of(weights: Weights, config: Config, tokenizer: Any, scorer: Scorer) -> Iterator["RolloutRunner"]:
    from offbeat.inference import load_sampler
    from offbeat.rollouts.runner import RolloutRunner

    with contextlib.closing(
        load_sampler(weights.load(config, tokenizer), SamplerSettings.of(config))
    ) as engine:
        yield RolloutRunner({"policy": engine}, scorer)


def _with_own_holdout(run: Run, config: Config) -> Config:
    """Return the config that reads the rows which the run set aside. Any other split holds trained rows."""
    own, data, advice = run.config, config.data, "Name other problems with data.eval=FILE."
    if data.holdout > own.data.holdout:
        raise InputError(
            f"data.holdout is {data.holdout:g}, but {run.path} set aside {own.data.holdout:g} and trained on "
            f"the rest. Leave data.holdout out. {advice}"
        )
    as_trained = dataclasses.replace(own.data, train=data.train, mix=data.mix)  # the file may have moved
    if data_hash(dataclasses.replace(own, data=as_trained)) != read_record(run.path)["data_hash"]:
        raise InputError(
            f"The data is not what {run.path} began with, so its holdout cannot be found again. "
            f"Restore the files that its config.yaml names, and leave data.train out. {advice}"
        )
    data = dataclasses.replace(data, version=own.data.version)
    if (
        data.version == 1
        and not data.mix
        and any(
            getattr(data, key) != getattr(own.data, key) for key in ("template", "prompt_key", "answer_key")
        )
    ):
        # That split goes by the prompts' text, so it is made with the run's way of reading them.
        held = load_data(
            dataclasses.replace(as_trained, holdout=data.holdout), own.seed, own.has_own_program
        ).eval["holdout"]
        sets = data.eval | {"holdout": [dict(problem.columns) for problem in held]}
        data = dataclasses.replace(data, eval=sets, holdout=0.0)
    return dataclasses.replace(config, data=data, seed=own.seed)


def run_and_settings(
    model_or_run: Run | str | os.PathLike[str], overrides: Mapping[str, Any]
) -> tuple[Run | None, dict[str, Any]]:
    run = (
        model_or_run if isinstance(model_or_run, Run) else Run(model_or_run) if is_run(model_or_run) else None
    )
    other_model = {"lora": None} if overrides.get("model") else {}  # which is not to be quantised
    return run, to_plain(run.config) | {"output": None} | other_model if run else {"model": model_or_run}


def evaluate(
    model_or_run: Run | str | os.PathLike[str], overrides: Mapping[str, Any], step: Step = None
) -> tuple[dict[str, float], Path]:
    """Return the metrics, and the folder where the answers are saved."""
    run, base = run_and_settings(model_or_run, overrides)
    if run and load_config(overrides).data.eval:  # sets named now take the place of the run's own
        base["data"] |= {"eval": {}, "holdout": 0.0}
    config = load_config(base, overrides)
    seen = on_training_data(config.data.eval, (run.config if run else config).data.sources.values())
    if not config.data.holdout:
        mix = {name: dataclasses.replace(one, source=None) for name, one in config.data.mix.items()}
        config = dataclasses.replace(config, data=dataclasses.replace(config.data, train=None, mix=mix))
        if not (config.data.eval or (config.makes_own_problems and config.eval.limit)):
            games = ", or eval.limit=50 for that many new episodes" * config.makes_own_problems
            raise InputError(f"Nothing to evaluate on. Add data.eval=FILE{games}.")
    to_read = _with_own_holdout(run, config) if run and config.data.holdout else config
    folder = (
        Path(config.output) if config.output else unused_folder(run.path if run else Path("runs"), "eval-")
    )
    refuse_existing(folder)
    with open_inputs(to_read, for_training=False) as inputs:
        from offbeat.evals.episodes import evaluate_sets

        config = dataclasses.replace(config, rollout=inputs.config.rollout)
        with runner_of(
            Weights.of(None if overrides.get("model") else run, step),
            config,
            inputs.codec.tokenizer,
            inputs.scorer,
        ) as runner:
            result = runner.run(evaluate_sets(inputs.eval, inputs.player, config, version=0))
    result.metrics.update(training_data_marks(seen))
    for name, rows in result.answers.items():
        file = folder / f"{name}.jsonl"
        write_lines(file, picture_files.with_paths(rows, file, folder / picture_files.FOLDER))
    write_lines(folder / "metrics.json", [result.metrics])
    return result.metrics, folder


def sample(config: Config, file: Path) -> None:
    """Write the `steps` batches that an offline run with this config would train on."""
    if file.exists():
        raise InputError(f"{file} exists already. Choose another name.")
    if not config.data.sources and not config.makes_own_problems:
        raise InputError("Nothing to sample from. Add data.train=FILE.")
    config = load_config(config, {"data.rollouts": None})
    with open_inputs(config) as inputs:
        from offbeat.methods import PolicyGradient

        config, method = inputs.config, PolicyGradient(inputs)
        with (
            runner_of(Weights(), config, inputs.codec.tokenizer, inputs.scorer) as runner,
            replacing(file) as partial,
            partial.open("w", encoding="utf-8") as lines,
        ):

            def write(batch: Batch) -> None:
                folder = file.with_name(f"{file.stem}-{picture_files.FOLDER}")
                rows = picture_files.with_paths(rollout_lines(batch), file, folder)
                lines.writelines(to_json(row) + "\n" for row in rows)

            runner.run(method.fill(range(config.steps), 0, {}, write))


def serve(
    model_or_run: str,
    overrides: Mapping[str, Any],
    port: int,
    on_ready: Callable[[str], None],
    step: Step = None,
) -> None:
    """Answer OpenAI's chat requests until interrupted. `on_ready` is given the base URL."""
    run, base = run_and_settings(model_or_run, overrides)
    config = load_config(base, overrides)
    require("offbeat serve needs aiohttp, which", "aiohttp", "serve")
    from offbeat import models
    from offbeat.rollouts.agents.chat import Chat
    from offbeat.rollouts.agents.endpoint import Endpoint, Inbox
    from offbeat.rollouts.agents.program import serve_forever
    from offbeat.rollouts.single_turn import Codec

    tokenizer, endpoint = models.load_tokenizer(ModelSettings.of(config)), Endpoint(model_or_run)
    codec = Codec(tokenizer, models.context_length(models.load_architecture(ModelSettings.of(config))))
    chat = Chat(codec, config.data, models.loading.load_end_tokens(ModelSettings.of(config), tokenizer))
    inbox = endpoint.inboxes[os.environ.get("OFFBEAT_API_KEY") or None] = Inbox()
    with (
        endpoint.serving(port),  # before the weights, since the port may be taken
        runner_of(
            Weights.of(None if overrides.get("model") else run, step), config, tokenizer, Scorer(())
        ) as runner,
    ):
        on_ready(endpoint.base_url)
        runner.run(serve_forever(inbox, chat, runner.start))


def export(run: Run, folder: Path, dtype: str = "auto", step: Step = None) -> None:
    """Write a run's weights as a plain model folder, with any adapter merged in."""
    refuse_existing(folder)
    import torch

    from offbeat.models import load_tokenizer

    config = load_config(run.config, {"device": "cpu", "dtype": "float32"})
    model = (weights := Weights.of(run, step)).load(
        config, load_tokenizer(ModelSettings.of(config)), unrounded=dtype == "float32"
    )
    with replacing(folder) as partial:
        model.save(partial, {}, merged=True, dtype=None if dtype == "auto" else getattr(torch, dtype))
        write_file(partial / "README.md", model_card(run, weights.version))
