"""Time TRL's GRPOTrainer on a case: the same model, prompts in the same order, sizes and objective."""

import functools
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import datasets
import torch
import transformers
import trl

from benchmarks.speed.case import Case, peak_gib, serve, text_hash
from benchmarks.speed.race import Judge
from offbeat.config import Config
from offbeat.data import load_data
from offbeat.models import policy
from offbeat.records import Attempt, Problem
from offbeat.rewards import Scorer
from offbeat.rollouts.order import problems_for


class Timer(transformers.TrainerCallback):
    def __init__(self, case: Case) -> None:
        self.totals: defaultdict[str, float] = defaultdict(float)
        with patch.object(
            policy, "keep_freed_memory", lambda: None
        ):  # the judge must not tune TRL's allocator
            self.judge = Judge(case) if case.target_accuracy is not None else None

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.monotonic()
            result = function(*arguments, **options)
            self.totals[part] += time.monotonic() - started
            return result

        return call

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.totals["seconds"] += time.monotonic() - self.started
        self.totals["steps"] += 1
        if self.judge and self.judge.is_over(state.global_step, self.totals["seconds"], model.state_dict()):
            control.should_training_stop = True


def _dataset(config: Config) -> datasets.Dataset:
    problems, per_step = load_data(config.data, config.seed).train, config.rollout.prompts
    order = [
        i for step in range(config.steps) for i in problems_for(step, per_step, len(problems), config.seed)
    ]
    return datasets.Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": problems[i].prompt}], "answer": problems[i].answer}
            for i in order
        ]
    )


def _arguments(case: Case, config: Config, folder: str) -> trl.GRPOConfig:
    options = {
        "per_device_train_batch_size": 4,
        "gradient_checkpointing": False,
        "bf16": False,
    } | case.options
    passes = config.rollout.prompts * config.rollout.group_size // options["per_device_train_batch_size"]
    return trl.GRPOConfig(
        output_dir=folder,
        model_init_kwargs={"dtype": options.pop("weights", "float32")},
        use_cpu=not torch.cuda.is_available(),
        num_generations=config.rollout.group_size,
        max_completion_length=config.rollout.max_tokens,
        generation_kwargs={"min_new_tokens": case.max_tokens} if case.full_length else None,
        gradient_accumulation_steps=passes,
        steps_per_generation=passes * case.sync_interval,
        scale_rewards="group" if config.algorithm.advantage == "standardised" else "none",
        loss_type="dapo",  # the mean over the step's tokens
        beta=0.0,
        learning_rate=case.lr,
        lr_scheduler_type="constant",
        weight_decay=config.optim.weight_decay,
        optim="adamw_torch_fused",
        max_steps=config.steps,
        shuffle_dataset=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )


def measure(case: Case) -> dict[str, Any]:
    config, timer = case.config(), Timer(case)
    with tempfile.TemporaryDirectory() as folder, Scorer(config.reward) as scorer:

        def reward(
            completions: list[Any], answer: list[str], completion_ids: list[Any], **_: Any
        ) -> list[Any]:
            texts = [messages[0]["content"] for messages in completions]
            if config.reward[0].fn is text_hash:
                rewards: list[Any] = text_hash(texts)
            else:  # our grader, so that grading costs both sides the same
                attempts = [
                    Attempt(Problem("", gold), text) for text, gold in zip(texts, answer, strict=True)
                ]
                rewards = [score.reward for score in scorer.score(attempts)[0]]
            timer.totals["tokens"] += sum(map(len, completion_ids))
            timer.totals["with_signal"] += sum(
                len(set(rewards[i : i + 8])) > 1 for i in range(0, len(texts), 8)
            )
            return rewards

        trainer = trl.GRPOTrainer(
            config.model,
            reward_funcs=timer.timed("reward", reward),
            args=_arguments(case, config, folder),
            train_dataset=_dataset(config),
            callbacks=[timer],
        )
        trainer._generate = timer.timed("sampling", trainer._generate)
        trainer.train()
    totals = timer.totals
    return {
        **totals,
        "learning": totals["seconds"] - totals["sampling"] - totals["reward"],
        "signal": totals["with_signal"] / (totals["steps"] * config.rollout.prompts),
        "peak_gib": peak_gib(),
    } | ({"reached": timer.judge.reached, "accuracies": timer.judge.accuracies} if timer.judge else {})


if __name__ == "__main__":
    serve(measure)
