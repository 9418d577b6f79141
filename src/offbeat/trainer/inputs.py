"""Reads and checks everything that a job needs, cheapest first, so that bad input shows before weights load."""

import hashlib
import logging
from dataclasses import dataclass
from typing import Any

from offbeat.config import Config
from offbeat.data import RecordedGroup, encode_prompts, load_data, read_rollouts
from offbeat.errors import InputError
from offbeat.records import Problem, Prompt
from offbeat.rewards import Scorer

log = logging.getLogger("offbeat")


@dataclass(frozen=True)
class Inputs:
    tokenizer: Any
    architecture: Any
    train: list[Prompt]
    recorded: list[RecordedGroup]  # instead of `train`, from `data.rollouts`
    eval: dict[str, list[Prompt]]
    data_hash: str


def read_inputs(config: Config, scorer: Scorer, for_training: bool = True) -> Inputs:
    data = load_data(config.data, config.seed)
    recorded = read_rollouts(config.data.rollouts) if config.data.rollouts and for_training else []
    train = with_gold(data.train, scorer) if for_training and not recorded else []

    from offbeat import models  # torch takes seconds

    architecture, tokenizer = models.load_architecture(config), models.load_tokenizer(config)
    scorer.tokenizer, why = tokenizer, models.explain_context(architecture)

    def encode(problems: list[Problem], what: str, max_tokens: int | None = None) -> list[Prompt]:
        key = "eval.max_tokens" if max_tokens else "rollout.max_tokens"
        limit = models.prompt_limit(architecture, max_tokens or config.rollout.max_tokens, key)
        return encode_prompts(problems, tokenizer, config.data, limit, what, why)

    prompts = encode(train, "data.train") if train else []
    count, longest = config.eval.limit, config.eval.max_tokens
    sets = {name: encode(rows[:count], f"the eval set {name}", longest) for name, rows in data.eval.items()}
    return Inputs(
        tokenizer, architecture, prompts, recorded, sets, _with_rollouts(data.fingerprint, recorded)
    )


def data_hash(config: Config) -> str:
    """Return the hash that a run with this config would record, without loading a tokenizer."""
    recorded = read_rollouts(config.data.rollouts) if config.data.rollouts else []
    return _with_rollouts(load_data(config.data, config.seed).fingerprint, recorded)


def with_gold(problems: list[Problem], scorer: Scorer) -> list[Problem]:
    if not scorer.needs_gold:
        return problems
    lacking = [problem for problem in problems if problem.answer is None]
    if lacking and len(lacking) == len(problems):
        raise InputError(
            f"The reward needs gold answers, and data.train has none. Name their column with data.answer_key; "
            f"the columns are {', '.join(problems[0].columns)}."
        )
    if lacking:
        log.warning(
            "Left out %d problems with no gold answer; the first is %s.", len(lacking), lacking[0].origin
        )
    return [problem for problem in problems if problem.answer is not None]


def _with_rollouts(fingerprint: str, recorded: list[RecordedGroup]) -> str:
    digest = hashlib.sha256(fingerprint.encode())
    for group in recorded:
        completions = [(c.text, c.reward, c.token_ids, c.logprobs, c.truncated) for c in group.completions]
        digest.update(repr((group.problem.prompt, group.prompt_ids, completions)).encode())
    return digest.hexdigest()
