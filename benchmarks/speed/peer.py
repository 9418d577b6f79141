"""Times TRL's GRPOTrainer on a case, with our model, sizes and objective, and our prompts in our order."""

import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import torch
import transformers
import trl
import trl.chat_template_utils

from benchmarks.speed.case import Case, Result, peak_gib, serve, text_hash
from offbeat.chat.messages import as_messages, with_system
from offbeat.chat.template import ChatTemplate
from offbeat.config import Config
from offbeat.envs.toolbox import load_tools
from offbeat.inputs.reading import open_inputs
from offbeat.methods.order import problems_for
from offbeat.records import Problem, Trajectory


class Timer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*given: Any, **options: Any) -> Any:
            started = time.monotonic()
            result = function(*given, **options)
            self.steps[-1][part] += time.monotonic() - started
            return result

        return call

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append(dict.fromkeys(("sampling", "reward", "tokens", "signal"), 0.0))
        self.started = time.monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        step = self.steps[-1]
        step["seconds"] = time.monotonic() - self.started
        step["learning"] = step["seconds"] - step["sampling"] - step["reward"]


def dataset(config: Config, problems: list[Problem]) -> datasets.Dataset:
    per_step, system = config.rollout.prompts, config.data.system_prompt
    order = [
        i for step in range(config.steps) for i in problems_for(step, per_step, len(problems), config.seed)
    ]
    return datasets.Dataset.from_list(
        [{"prompt": with_system(as_messages(problems[i].prompt), system), "index": i} for i in order]
    )


def arguments(case: Case, config: Config, folder: str) -> trl.GRPOConfig:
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
        steps_per_generation=passes * config.schedule.sync_interval,
        max_tool_calling_iterations=config.rollout.max_turns - 1,
        scale_rewards="group" if config.algorithm.advantage == "standardised" else "none",
        loss_type="dapo",  # the mean over the step's tokens
        beta=0.0,
        learning_rate=config.optim.lr,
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


def _with_tools(config: Config) -> dict[str, Any]:
    """TRL refuses a template that drops tools and calls, so it gets one that writes them as we do, and a parser."""
    tokenizer, tools = transformers.AutoTokenizer.from_pretrained(config.model), load_tools(config.tools)
    ours = ChatTemplate(tokenizer, config.data).render(
        Problem("Hello", tools=[tool.schema for tool in tools])
    )
    tokenizer.chat_template = (
        f"{{% raw %}}{ours.partition('<|im_start|>user')[0]}{{% endraw %}}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}{% for call in m.tool_calls or [] %}"
        '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
        "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer.response_template = trl.chat_template_utils.qwen3_template
    return {"processing_class": tokenizer, "tools": [tool.function for tool in tools]}


def train(case: Case) -> Result:
    config, timer = case.config(), Timer()
    with tempfile.TemporaryDirectory() as folder, open_inputs(config) as inputs:
        problems, size = [prompt.problem for prompt in inputs.train], config.rollout.group_size

        def reward(
            completions: list[Any], index: list[int], completion_ids: list[Any], **_: Any
        ) -> list[Any]:
            texts = [
                [m for m in turns if m["role"] == "assistant"][-1].get("content") or ""
                for turns in completions
            ]
            if config.reward[0].fn is text_hash:
                rewards: list[Any] = text_hash(texts)
            else:  # our grader, so that grading costs both sides the same
                attempts = [Trajectory(problems[i], text) for text, i in zip(texts, index, strict=True)]
                rewards = [score.reward for score in inputs.scorer.score(attempts)[0]]
            with_signal = sum(len(set(rewards[i : i + size])) > 1 for i in range(0, len(texts), size))
            timer.steps[-1]["tokens"] += sum(map(len, completion_ids))
            timer.steps[-1]["signal"] += with_signal / config.rollout.prompts
            return rewards

        trainer = trl.GRPOTrainer(
            config.model,
            reward_funcs=timer.timed("reward", reward),
            args=arguments(case, config, folder),
            train_dataset=dataset(config, problems),
            callbacks=[timer],
            **(_with_tools(config) if config.tools else {}),
        )
        trainer._generate = timer.timed("sampling", trainer._generate)
        trainer.train()
    return {"steps": timer.steps, "peak_gib": peak_gib()}


if __name__ == "__main__":
    serve(train)
