"""This module runs a user's function on a batch. If that fails, it finds the bad rows, so the rest keep a reward."""

import contextlib
import copy
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, zip_longest
from typing import Any

from offbeat.config.api import DEFAULT_CONCURRENCY
from offbeat.errors import InputError, describe_error
from offbeat.records import Problem, Trajectory
from offbeat.rewards.base import RewardContext, RewardFn, RewardResult
from offbeat.rewards.parallel import on_threads
from offbeat.rewards.user import conventions, message_form
from offbeat.rewards.user.conventions import ConventionError
from offbeat.usercode import Caller, TimedOut, is_async, name_of

logger = logging.getLogger("offbeat")

MOST_HANGS_IN_A_ROW = 4  # each costs a whole timeout, so the search for the bad rows must end somewhere
EVALUATION_PATIENCE = 1200  # seconds of hangs in a row; a row that is never tried would count as wrong


class UserReward(RewardFn):
    def __init__(
        self,
        function: Callable[..., Any],
        timeout: float,
        name: str | None = None,
        concurrency: int | None = None,
    ) -> None:
        self.name = name or name_of(function)
        self._function = function
        self._signature = conventions.read_signature(function, self.name)
        self._timeout = timeout
        self._concurrency = concurrency or (DEFAULT_CONCURRENCY if is_async(function) else 1)
        self.overlaps = is_async(function) or self._concurrency > 1  # any other keeps the main thread
        self._places = threading.Semaphore(self._concurrency)  # several groups may be scored at once
        self._warned_of_retry = False
        self._tokenizer: Any = None  # a copy, since the function may change it

    def __call__(self, trajectories: Sequence[Trajectory], context: RewardContext) -> list[RewardResult]:
        groups = [
            list(rows) for _, rows in groupby(range(len(trajectories)), lambda i: trajectories[i].problem)
        ]
        if self._signature.form == "verl":
            return self._call_in_parts(_single_rows(groups), trajectories, context)
        try:
            return _blamed(self._call(trajectories, context))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            failure = error
        if len(trajectories) > 1:
            # Whole groups come first, because a reward may compare the completions of a group.
            parts = groups if len(groups) > 1 else _single_rows(groups)
            results = self._call_in_parts(parts, trajectories, context)
            if any(result.failed for result in results):
                return results
            if not isinstance(
                failure, ConventionError
            ):  # a wrong shape that no row explains is the function's fault
                self._warn_of_retry(failure)
                return results
        return [
            RewardResult(None, self._describe(failure), cause=failure, blamed=len(trajectories) == 1)
        ] * len(trajectories)

    def takes(self, keyword: str) -> bool:
        return keyword in self._signature.named or (
            self._signature.takes_any and self._signature.form == "trl"
        )

    def check(self, problems: Sequence[Problem], has_turns: bool) -> None:
        """Tries a function whose code reads messages on one text, and refuses it if that is why it fails."""
        problem = next((one for one in problems if isinstance(one.prompt, str) and not has_turns), None)
        if not problem or self._signature.form != "trl" or not message_form.reads_messages(self._function):
            return
        try:
            self._call([Trajectory(problem, "The answer is 1.")], RewardContext(0, 0, None))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if message_form.took_text_for_messages(error):
                raise InputError(
                    f"reward: {self.name} expects messages, but {problem.origin or 'the first row'} holds text, so "
                    f"prompts and completions are text: it raised {describe_error(error)}. {message_form.ADVICE}"
                ) from None

    def _call_in_parts(
        self, parts: list[list[int]], trajectories: Sequence[Trajectory], context: RewardContext
    ) -> list[RewardResult]:
        """Calls the function on each part of a batch, and then row by row on the parts that failed."""
        results = [RewardResult(None, self._describe(TimedOut()))] * len(trajectories)
        queue, hangs = deque(parts), 0
        patience = EVALUATION_PATIENCE if context.evaluating else 0

        def work() -> None:
            nonlocal hangs
            with contextlib.suppress(IndexError):  # another thread took the last part
                while queue and hangs < max(MOST_HANGS_IN_A_ROW, patience / self._timeout):
                    rows = queue.popleft()
                    try:
                        part, hangs = _blamed(self._call([trajectories[row] for row in rows], context)), 0
                    except KeyboardInterrupt:
                        raise
                    except BaseException as error:
                        alone = len(rows) == 1  # or else any of the others may be the cause
                        part = [RewardResult(None, self._describe(error), cause=error, blamed=alone)] * len(
                            rows
                        )
                        hangs = hangs + 1 if isinstance(error, TimedOut) else 0
                        if len(rows) > 1:
                            queue.extend([row] for row in rows)
                    for row, result in zip(rows, part, strict=True):
                        results[row] = result

        on_threads(work, min(self._concurrency, len(parts)))
        return results

    def _call(self, trajectories: Sequence[Trajectory], context: RewardContext) -> list[RewardResult]:
        if self._signature.form == "verl":
            returned = self._run(conventions.verl_keywords(trajectories[0], context.tokenizer))
            results = [conventions.read_verl_result(returned)]
            metrics = conventions.numbers_in(results[0].extra)
        elif self._signature.form == "verl_batch":
            returned = self._run(conventions.verl_batch_keywords(trajectories, context.tokenizer))
            results = list(
                map(conventions.read_verl_result, conventions.one_each(returned, len(trajectories)))
            )
            metrics = [pair for result in results for pair in conventions.numbers_in(result.extra)]
        elif self._signature.form == "openrlhf":
            returned = self._run(conventions.openrlhf_keywords(trajectories, context.tokenizer))
            results, metrics = conventions.read_openrlhf_result(returned, len(trajectories))
        else:
            results, metrics = self._call_as_trl(trajectories, context)
        for name, value in metrics:  # only now, so that a call that failed logs nothing
            if abs(value) <= conventions.LARGEST_METRIC:
                context.metrics.setdefault(name, []).append(value)
        return results

    def _call_as_trl(
        self, trajectories: Sequence[Trajectory], context: RewardContext
    ) -> tuple[list[RewardResult], list[tuple[str, float]]]:
        metrics: list[tuple[str, float]] = []
        extra: dict[str, list[Any]] = {}
        keywords = conventions.trl_keywords(trajectories, context, self._signature)
        keywords["log_metric"] = lambda name, value: metrics.append((str(name), float(value)))
        keywords["log_extra"] = lambda column, values: extra.setdefault(column, []).extend(values)
        if "processing_class" in self._signature.named:  # TRL does not pass it, so only those who ask get it
            if self._tokenizer is None:
                self._tokenizer = copy.deepcopy(context.tokenizer)
            keywords["processing_class"] = self._tokenizer
        return conventions.read_trl_result(self._run(keywords), len(trajectories), extra), metrics

    def _run(self, offered: dict[str, Any]) -> Any:
        call = partial(self._function, **self._signature.select(offered))
        threads = threading.Semaphore() if self.overlaps else None
        with self._places, contextlib.closing(Caller(self._timeout, threads=threads)) as caller:
            return caller.call(f"The reward {self.name}", call)

    def _describe(self, error: BaseException) -> str:
        if isinstance(error, TimedOut):
            return f"it did not return within {self._timeout:g} s (the reward's `timeout`)"
        if isinstance(error, ConventionError):
            return str(error)
        return f"it raised {describe_error(error)}{message_form.hint(error)}"

    def _warn_of_retry(self, failure: BaseException) -> None:
        if not self._warned_of_retry:
            self._warned_of_retry = True
            cause = self._describe(failure)
            logger.warning("Reward %s failed on a whole batch but worked on its parts: %s.", self.name, cause)


def _blamed(results: list[RewardResult]) -> list[RewardResult]:
    return [replace(result, blamed=result.failed) for result in results]


def _single_rows(groups: list[list[int]]) -> list[list[int]]:
    """Takes rows from each group in turn, so that one problem that always hangs does not end the search."""
    return [[row] for row in chain.from_iterable(zip_longest(*groups)) if row is not None]
