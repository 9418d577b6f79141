"""`offbeat sample` writes scored rollouts to a file, for training on later."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offbeat.commands.weights import Weights, runner_of
from offbeat.config import Config, load_config
from offbeat.errors import InputError
from offbeat.formats.lines import Tokens, rollout_lines
from offbeat.inputs.reading import open_inputs
from offbeat.records import Batch
from offbeat.runs import picture_files
from offbeat.runs.files import replacing, to_json

log = logging.getLogger("offbeat")

_ROUNDS = 8  # of requests to a hosted model, after which its answers are written down


def sample(config: Config, file: Path) -> None:
    """Write the `steps` batches that an offline run with this config would train on."""
    if file.exists():
        raise InputError(f"{file} exists already. Choose another name.")
    if not config.data.sources and not config.makes_own_problems:
        raise InputError("Nothing to sample from. Add data.train=FILE.")
    config = load_config(config, {"data.rollouts": None})
    with open_inputs(config) as inputs:
        from offbeat.methods import PolicyGradient
        from offbeat.methods.method import WAVE

        config, method = inputs.config, PolicyGradient(inputs)
        wave = _ROUNDS * config.api.concurrency if config.api else WAVE
        with (
            replacing(file) as partial,
            partial.open("w", encoding="utf-8") as lines,
            runner_of(Weights(), config, inputs.renderer.tokenizer, inputs.scorer) as runner,
        ):

            def write(batch: Batch) -> None:
                folder = file.with_name(f"{file.stem}-{picture_files.FOLDER}")
                rows = picture_files.with_paths(
                    (_hosted_lines if config.api else rollout_lines)(batch), file, folder
                )
                lines.writelines(to_json(row) + "\n" for row in rows)

            try:
                runner.run(method.fill(range(config.steps), 0, {}, write, wave))
            except BaseException:
                if lines.tell():  # what a hosted model has answered is paid for
                    lines.close()
                    kept = partial.rename(_unfinished(file))
                    log.warning("The batches that were whole by then are in %s.", kept)
                raise


def _unfinished(file: Path) -> Path:
    names = (file.with_stem(f"{file.stem}-unfinished-{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _hosted_lines(batch: Batch) -> Iterator[dict[str, Any]]:
    """Gives lines with no ids, and with `messages` for a single answer too, which keep its calls and its thinking."""
    from offbeat.envs.hosted import replies

    trajectories = (one for group in batch.groups for one in group.trajectories)
    for line, one in zip(rollout_lines(batch), trajectories, strict=True):
        kept = {key: line[key] for key in line if key not in (*Tokens.__annotations__, "spans", "other_rows")}
        yield kept | {"messages": replies(one)}
