"""Our gradient beside those of TRL's two GRPO trainers, on one batch: python benchmarks/trl_gradients.py

TRL samples and scores the batch, and both sides then differentiate at weights moved away from the sampler's,
so that ratios differ from 1 and clipping matters. docs/methods.md explains each convention set below.
"""

import collections
import sys
import tempfile
import zlib
from types import SimpleNamespace
from typing import Any
from unittest import mock

import accelerate
import datasets
import numpy as np
import torch
import transformers
import trl
from trl.trainer import async_grpo_trainer

from offbeat.algorithms import Objective
from offbeat.config import LearnerSettings, ModelSettings, SamplerSettings, load_config
from offbeat.inference import generate, load_sampler
from offbeat.learner import LocalLearner
from offbeat.models import LanguageModel
from offbeat.records import Group, Problem, Score, Segment, Trajectory
from offbeat.samples import Request, Sample

GROUP, PROMPTS, MAX_TOKENS, TEMPERATURE, TOLERANCE = 4, 3, 12, 0.8, 1e-5
ON_A_CPU = {"device": "cpu", "dtype": "float32"}
TRL_STD = {"std": "sample", "std_eps": 1e-4}
CASES: dict[str, tuple[dict[str, Any], dict[str, Any], float]] = {  # our fields, TRL's arguments, the move
    "grpo": (TRL_STD, {"loss_type": "dapo"}, 0.02),
    "grpo, per completion": (TRL_STD | {"normaliser": "completions"}, {"loss_type": "grpo"}, 0.02),
    "dr-grpo": ({}, {"loss_type": "dr_grpo", "scale_rewards": "none"}, 0.02),
    "dapo": (TRL_STD, {"loss_type": "dapo", "epsilon_high": 0.28}, 0.02),
    "gspo": (
        TRL_STD,
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
        0.001,
    ),
    "cispo": (TRL_STD | {"eps_high": 0.2}, {"loss_type": "cispo", "epsilon_high": 1.2}, 0.02),
}


def tiny_model_and_tokenizer() -> tuple[Any, Any]:
    from tokenizers import Tokenizer, models

    vocabulary = {token: index for index, token in enumerate(["</s>", *"abcdefghij"])}
    core = Tokenizer(models.BPE(vocabulary, []))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="</s>"
    )
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=11, eos_token_id=0, initializer_range=0.1, **shape)
    return transformers.LlamaForCausalLM(config), tokenizer


def reward_of(ids: list[int]) -> float:
    return zlib.crc32(bytes(ids)) % 3 / 2


def scored(prompt_ids: list[int], sample: Sample) -> Trajectory:
    one = Trajectory.of_answer(Problem(""), "", Segment(prompt_ids).with_turn(sample), sample.truncated)
    one.score = Score(reward_of(sample.token_ids))
    return one


def groups_of(batch: dict[str, torch.Tensor]) -> list[Group]:
    def rows(name: str, mask: str) -> list[list[Any]]:
        return [row[kept.bool()].tolist() for row, kept in zip(batch[name], batch[mask], strict=True)]

    pairs = zip(
        rows("completion_ids", "completion_mask"), rows("old_per_token_logps", "completion_mask"), strict=True
    )
    samples = [Sample(ids, old, ids[-1] != 0) for ids, old in pairs]
    prompts = rows("prompt_ids", "prompt_mask")
    return [
        Group(Problem(""), [scored(prompts[i], one) for one in samples[i : i + GROUP]])
        for i in range(0, len(prompts), GROUP)
    ]


def compare(name: str, folder: str) -> tuple[float, int]:
    fields, arguments, move = CASES[name]
    model, tokenizer = tiny_model_and_tokenizer()
    rows = [{"prompt": text} for text in ("abc", "defghij", "a")]
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=lambda completion_ids, **_: [reward_of(ids) for ids in completion_ids],
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_list(rows),
        args=trl.GRPOConfig(
            folder,
            per_device_train_batch_size=GROUP * PROMPTS,
            num_generations=GROUP,
            num_iterations=2,  # makes TRL keep the old log-probs
            max_completion_length=MAX_TOKENS,
            temperature=TEMPERATURE,
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            report_to=[],
            **arguments,
        ),
    )
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    batch = trainer._generate_and_score_completions([row for row in rows for _ in range(GROUP)])
    for parameter in model.parameters():
        parameter.data += move * torch.randn_like(parameter)

    trainer.compute_loss(model, batch).backward()
    return beside_ours(model, {"name": name.partition(",")[0], **fields}, groups_of(batch))


def compare_async(folder: str) -> tuple[float, int]:
    """AsyncGRPOTrainer needs a vLLM server and a GPU. So our engine samples, and only its advantages and loss run."""
    arguments = trl.AsyncGRPOConfig(folder, bf16=False, use_cpu=True, report_to=[])
    model, tokenizer = tiny_model_and_tokenizer()
    config = load_config(ON_A_CPU)
    engine = load_sampler(
        LanguageModel(tiny_model_and_tokenizer()[0].eval(), tokenizer, ModelSettings.of(config), False),
        SamplerSettings.of(config),
    )
    requests = [
        Request(
            ids,
            list(range(GROUP * at, GROUP * (at + 1))),
            MAX_TOKENS,
            TEMPERATURE,
            top_logprobs=arguments.num_sampler_logprobs,
        )
        for at, ids in enumerate([[1, 2, 3], [4, 5, 6, 7, 8], [1]])
    ]
    groups = [
        Group(Problem(""), [scored(request.prompt_ids, one) for one in samples])
        for request, samples in zip(requests, generate(engine, requests), strict=True)
    ]
    groups = [group for group in groups if group.has_signal]  # TRL drops the others
    for parameter in model.parameters():
        parameter.data += 0.04 * torch.randn_like(parameter)
    for group in groups:
        rewards = SimpleNamespace(rewards=np.array(group.rewards))
        advantages = async_grpo_trainer.AsyncRolloutLoop.compute_advantages(None, rewards)
        for completion, advantage in zip(group.trajectories, advantages, strict=True):
            loss = async_loss(model, arguments, completion.first.prompt_ids, completion.first, advantage)
            (loss / sum(one.length for group in groups for one in group.trajectories)).backward()
    return beside_ours(model, {"name": "trl-async"}, groups)


def async_loss(
    model: Any, arguments: Any, prompt: list[int], sample: Sample, advantage: float
) -> torch.Tensor:
    """Give TRL's summed loss for one completion, with a plain log-softmax in place of its fused output layer."""

    def forward(shift_labels: torch.Tensor, score_ids: torch.Tensor, **_: Any) -> Any:
        logits = model(torch.tensor([prompt + sample.token_ids])).logits[:, len(prompt) - 1 : -1]
        every = (logits / TEMPERATURE).log_softmax(-1)
        chosen = every.gather(2, shift_labels[..., None])
        return SimpleNamespace(log_probs=chosen, score_log_probs=every.gather(2, score_ids), entropy=chosen)

    ids, top = torch.tensor([sample.token_ids]), torch.tensor([sample.top_logprobs])
    inputs = collections.defaultdict(
        lambda: torch.zeros_like(ids),
        {
            "attention_mask": torch.ones_like(ids),
            **dict.fromkeys(("global_n_tokens", "global_n_forward_tokens", "mean_seq_len"), torch.ones(1)),
            "shift_labels": ids,
            "token_index": torch.arange(ids.shape[1])[None],
            "old_log_probs": torch.tensor([sample.logprobs]),
            "advantages": torch.full(ids.shape, advantage),
            "sampler_ids": top[..., 0].long(),
            "sampler_log_probs": top[..., 1],
        },
    )
    trainer = mock.MagicMock(
        args=arguments, accelerator=accelerate.Accelerator(cpu=True), aux_loss_enabled=False
    )
    trainer.epsilon_low = trainer.epsilon_high = arguments.epsilon
    with mock.patch.object(async_grpo_trainer, "unpad_tree", return_value={}):
        return async_grpo_trainer.AsyncGRPOTrainer.compute_loss(trainer, forward, inputs)


def beside_ours(model: Any, algorithm: dict[str, Any], groups: list[Group]) -> tuple[float, int]:
    """Give how far our gradient is from the one on `model`, and the tokens that our mask removed."""
    config = load_config(ON_A_CPU, {"algorithm": algorithm})
    own_model, tokenizer = tiny_model_and_tokenizer()
    own_model.load_state_dict(model.state_dict())
    objective = Objective(config.algorithm)
    learner = LocalLearner(
        LanguageModel(own_model.eval(), tokenizer, ModelSettings.of(config)), LearnerSettings.of(config)
    )
    learner.tune()
    update = learner.forward_backward(
        objective.train_samples(groups, MAX_TOKENS, TEMPERATURE, 0), objective.loss
    )
    ours, theirs = (torch.cat([p.grad.flatten() for p in side.parameters()]) for side in (own_model, model))
    return float((ours - theirs).norm() / theirs.norm()), update.clipped_tokens


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = {name: compare(name, scratch) for name in CASES} | {"trl-async": compare_async(scratch)}
    print(f"TRL {trl.__version__}\n| Method | Relative difference | Tokens masked |\n|---|---|---|")
    for name, (difference, clipped) in results.items():
        print(f"| {name} | {difference:.1e} | {clipped} |")
    sys.exit(not all(difference < TOLERANCE for difference, _ in results.values()))
