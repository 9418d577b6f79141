"""`offbeat grade` scores responses that were written earlier: a table of them, a rollout file, or a run's own."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from offbeat.commands.show import is_stored, stored_lines
from offbeat.config import Config, ModelSettings, load_config
from offbeat.config.rewards import SANDBOXED_REWARDS
from offbeat.data import accepted_answers, answer_text, gold_answer, load_data, read_rows
from offbeat.data.problems import tool_schemas
from offbeat.errors import InputError, RunError
from offbeat.formats.cells import is_left_out, stored_row
from offbeat.formats.lines import from_rollout
from offbeat.pictures import row_for_users
from offbeat.records import Problem, Trajectory
from offbeat.rewards import Scorer
from offbeat.runs import Run
from offbeat.runs.run import is_run

log = logging.getLogger("offbeat")

Line = dict[str, Any]
_NO_TOKENS: Line = {"prompt_ids": [], "token_ids": [], "logprobs": None, "other_rows": [], "spans": []}
_NO_TOKENS |= {"tool_calls": 0, "tool_errors": 0, "stop_reason": "answered", "truncated": False}


def grade(source: str, reward: Mapping[str, Any], step: str | None, name: str | None) -> Iterator[Line]:
    """Yields each response's new reward. `reward` holds that config key, or nothing for a run's own or `math`."""
    run = Run(source) if is_run(source) else None
    config = load_config(reward)
    if run:
        config = dataclasses.replace(run.config, reward=config.reward) if reward else run.config
    if not config.reward:
        raise InputError(
            f"{source} took its rewards from its episodes, which are over. Name one with --reward."
        )
    own = {key: one.reward for key, one in config.data.mix.items() if one.reward and not reward}
    if run or step or name or Path(source, "metrics.json").is_file():
        lines = enumerate(stored_lines(Path(source), step, name), 1)
        rows: Any = ((f"answer {number} of {source}", line) for number, line in lines)
    else:
        rows = read_rows(source, "eval")
    with Scorer(config.reward, config.correct_at, config.steps, by_source=own) as scorer:
        scorer.tokenizer, scorer.max_tokens = run and _tokenizer(run), config.rollout.max_tokens
        reader, scored = _Reader(config, scorer, run is not None), set[bool]()
        for at, batch in itertools.groupby(rows, lambda pair: is_stored(pair[1]) and pair[1].get("step")):
            given, trajectories = zip(
                *((row, reader.read(row, origin)) for origin, row in batch), strict=True
            )
            scores, _ = scorer.for_evaluation().score(trajectories, int(at or 0))
            for row, score in zip(given, scores, strict=True):
                place = {key: row[key] for key in ("step", "group", "problem") if key in row}
                told = {"extra": dict(score.extra), "error": score.error}
                line = {"reward": score.reward} | {key: value for key, value in told.items() if value}
                yield place | line | {"old_reward": row.get("reward")} if is_stored(row) else line
                scored.add(score.reward is not None or not score.error)
        if scored == {False}:
            raise RunError("The reward failed on every response.")


def _tokenizer(run: Run) -> Any:
    """Loads the run's tokenizer if its folder has one, since some rewards read special tokens."""
    for folder in (run.path / "model", run.path / "best"):
        if (folder / "tokenizer_config.json").is_file():
            from offbeat.models import load_tokenizer

            return load_tokenizer(dataclasses.replace(ModelSettings.of(run.config), model=str(folder)))
    return None


class _Reader:
    def __init__(self, config: Config, scorer: Scorer, is_run: bool) -> None:
        self.config, self.scorer, self.is_run = config, scorer, is_run
        self._warned: set[str] = set()
        self._last: Problem | None = None

    def read(self, row: Line, origin: str) -> Trajectory:
        return self._stored(row, origin) if is_stored(row) else self._typed(row, origin)

    def _typed(self, row: Line, origin: str) -> Trajectory:
        cells = {str(name).strip().lower(): value for name, value in row.items()}
        if "completion" in cells:  # another program's rollouts
            aliases = {"response": "completion", "gold": "answer"}
            cells = {name: cells[alias] for name, alias in aliases.items() if alias in cells} | cells
        gold = answer_text(cells.get("gold"))
        if gold and ("####" in gold or "\\boxed" in gold):  # a worked solution
            gold = gold_answer(gold)
        problem = Problem(
            cells.get("prompt") or "", gold, row, origin, accepted=accepted_answers(cells.get("gold"))
        )
        reads_columns = all(one.fn in SANDBOXED_REWARDS for one in self.config.reward)
        needed = ["gold"] * (self.scorer.needs_gold(problem) and not reads_columns) + ["response"]
        if missing := [name for name in needed if name not in cells]:
            raise InputError(
                f"{origin} has no {missing[0]}. Each row needs {' and '.join(needed[::-1])}; it has {list(row)}."
            )
        response = cells["response"] if isinstance(cells["response"], str) else answer_text(cells["response"])
        return Trajectory(problem, response or "")

    def _stored(self, line: Any, origin: str) -> Trajectory:
        line = _NO_TOKENS | {key: cell for key, cell in line.items() if cell is not None}
        line = {"correct": None, "reward": None} | line | {"tool_images": []}
        row, answer = self._whole(line.pop("row", {})), line.get("answer")
        # The gold's own cell says which other forms of it are right.
        golds = (cell for cell in _cells_in(row) if answer and gold_answer(cell) == answer)
        gold = max(golds, key=lambda cell: len(str(cell)), default=None)
        problem = Problem(
            line["prompt"],
            answer,
            row,
            origin,
            tool_schemas(line.pop("tools", None) or row.get("tools"), origin),
            gold if isinstance(gold, str) else None,
            line.get("source"),
            accepted=accepted_answers(gold),
        )
        if "turns" not in line:  # a hosted model's single answer is no episode
            line.pop("messages", None)
        one = from_rollout(line, problem)
        # Rewards know a group by its equal problems.
        if self._last and dataclasses.replace(one.problem, origin=self._last.origin) == self._last:
            one.problem = self._last
        self._last, one.text_is_returned = one.problem, bool(self.config.agent and one.env)
        one.failure = line.get("error") if line["stop_reason"] == "error" else None
        return one

    def _whole(self, row: Line) -> Line:
        """Puts back the cells that a line has left out. One that cannot be found is dropped, with a warning."""
        lost = {name for name, cell in row.items() if is_left_out(cell) and cell not in self._owners}
        if unsaid := lost - self._warned:
            self._warned |= unsaid
            message = "The reward does not get the column %s, which was too large to store and is not in a run's data."
            log.warning(message, min(unsaid))
        return {
            name: row_for_users(self._owners[cell][0])[self._owners[cell][1]] if is_left_out(cell) else cell
            for name, cell in row.items()
            if name not in lost
        }

    @functools.cached_property
    def _owners(self) -> dict[str, tuple[Problem, str]]:
        """This maps each note that stands for a cell to that cell's problem and column."""
        config = self.config
        if not self.is_run:
            return {}
        try:
            needed = config.steps * config.rollout.prompts
            data = load_data(config.data, config.seed, config.has_own_program, needed, config.eval.limit)
        except InputError as error:
            log.warning("%s", error)
            return {}
        return {
            cell: (problem, name)
            for problem in itertools.chain(data.train, *data.eval.values())
            for name, cell in zip(problem.columns, stored_row(problem.columns).values(), strict=False)
            if is_left_out(cell)
        }


def _cells_in(row: Line) -> Iterator[Any]:
    for cell in row.values():
        yield cell
        if isinstance(cell, dict):
            yield from _cells_in(cell)
