"""Rewards that run side by side, reward models and the length penalty."""

import asyncio
import threading

import pytest
import tiny
import torch
import transformers
from agents_support import CHATML
from trajectories import said

from offbeat.config import load_config
from offbeat.errors import InputError
from offbeat.records import Problem
from offbeat.rewards import Scorer


def scores_of(reward, texts, *overrides, **more):
    attempts = [said(Problem("why?", "gold"), text, [5] * len(text)) for text in texts]
    with Scorer(load_config({"reward": reward}, *overrides).reward, **more) as scorer:
        return scorer.score(attempts)[0]


def test_the_calls_of_several_rewards_all_wait_at_the_same_time():
    everyone = threading.Barrier(8 + 1 + 8 + 1, timeout=20)  # none returns until all have begun

    async def each(data_source, solution_str, ground_truth):
        (thread := threading.Thread(target=everyone.wait)).start()
        while thread.is_alive():
            await asyncio.sleep(0.01)
        return len(solution_str)

    async def whole(completions):
        await asyncio.to_thread(everyone.wait)
        return [10] * len(completions)

    def threaded(solution_str):
        return everyone.wait() * 0 + 100

    def plain(completions):
        assert threading.current_thread() is threading.main_thread()
        return [everyone.wait() * 0] * len(completions)

    scores = scores_of([plain, each, whole, {"fn": threaded, "concurrency": 8}], ["x" * n for n in range(8)])
    assert [score.reward for score in scores] == [110 + n for n in range(8)] and not everyone.broken


def test_concurrency_is_a_limit_and_one_late_call_spares_the_others():
    running, most = set(), []

    async def each(solution_str):
        running.add(solution_str)
        most.append(len(running))
        try:
            await asyncio.sleep(99 if solution_str == "0" else 0.15)
        finally:
            running.remove(solution_str)
        return 1

    scores = scores_of(each, map(str, range(18)), {"reward.concurrency": 3, "reward.timeout": 1})
    assert [score.reward for score in scores] == [None] + [1] * 17 and most[2] == 3 and max(most[:12]) == 3


@pytest.mark.parametrize("pad", [None, 0])
def test_a_reward_model_scores_each_conversation_as_it_would_alone(tmp_path, tiny_model, pad):
    architecture, tokenizer = tiny.model(num_labels=1, pad_token_id=pad).config, tiny.tokenizer()
    model = transformers.AutoModelForSequenceClassification.from_config(architecture).eval()
    tokenizer.chat_template = CHATML.replace("<|im_start|>", "").replace("<|im_end|>", "</s>")
    model.save_pretrained(tmp_path / "rm")
    tokenizer.save_pretrained(tmp_path / "rm")
    texts = ["a", "a longer one", "x" * 2000]
    *scores, too_long = scores_of({"model": tmp_path / "rm"}, texts)
    for text, score in zip(texts, scores, strict=False):
        ids = tokenizer.encode(f"user\nwhy?</s>\nassistant\n{text}</s>\n")
        assert score.parts == {"rm": pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-5)}
    assert too_long.reward is None and "takes 1 to 1024" in too_long.error
    with pytest.raises(InputError, match="no sequence classifier with one label"):
        scores_of({"model": tiny_model}, texts)


def test_overlong_answers_lose_up_to_one():
    lengths = ["x" * n for n in (1, 80, 90, 100, 200)]
    assert [score.reward for score in scores_of("overlong", lengths, max_tokens=100)] == [0, 0, -0.5, -1, -1]
    assert scores_of({"fn": "overlong", "buffer": 40}, lengths, max_tokens=100)[1].reward == -0.5
