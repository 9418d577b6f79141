import statistics
import threading
import time

import pytest
import tiny

from offbeat.chat.renderer import Renderer
from offbeat.config import Reward
from offbeat.envs import Generate, Sampling, load_envs
from offbeat.envs.runner import RolloutRunner
from offbeat.errors import RunError
from offbeat.inference import generate
from offbeat.records import Problem, Prompt
from offbeat.rewards import Scorer
from offbeat.samples import Request


def turns(prompt, count):
    """Each turn follows the last one's tokens."""
    for turn in range(count):
        (sample,) = yield Generate(Request(prompt, [turn], 2 + turn, 1.0))
        prompt = prompt + sample.token_ids
    return prompt


def together(episodes):
    return (yield list(episodes))


def test_episodes_advance_independently_and_give_their_results_in_order():
    engine, expected = tiny.engine(tiny.model()), []
    for count in (4, 0, 2):
        ids = [4 + count]
        for turn in range(count):
            ids = ids + generate(engine, [Request(ids, [turn], 2 + turn, 1.0)])[0][0].token_ids
        expected.append(ids)
    runner = RolloutRunner({"policy": engine}, None)
    assert runner.run(together(turns([4 + count], count) for count in (4, 0, 2))) == expected
    assert runner.run(together([])) == []


def answers(lengths, step=0):
    envs = load_envs(config := tiny.config())
    with envs.running(Renderer(tiny.tokenizer(), config.data), False):
        prompts = [Prompt(Problem(f"p{index}"), [4]) for index in range(len(lengths))]
        return (
            yield [
                envs.rollout(p, [0, 1], Sampling(n, 1.0), step) for p, n in zip(prompts, lengths, strict=True)
            ]
        )


def test_a_quick_reward_sees_each_whole_step_in_order_whichever_group_ends_first():
    calls = []

    def reward(prompts, **_):
        calls.append("".join(prompts))
        return list(range(len(prompts)))

    with Scorer([Reward(reward)]) as scorer:
        runner = RolloutRunner({"policy": tiny.engine(tiny.model())}, scorer)
        first, _ = runner.run(together([answers([9, 1, 4]), answers([2], step=1)]))
    assert calls == ["p0p0p1p1p2p2", "p0p0"]
    assert [group.rewards for group, _ in first] == [[0, 1], [2, 3], [4, 5]]


def test_a_failure_while_polling_waits_for_finish_and_stays():
    with Scorer([Reward(lambda completions, **_: 1 / 0)]) as scorer:
        runner = RolloutRunner({"policy": tiny.engine(tiny.model())}, scorer)
        runner.start(answers([1]))
        for _ in range(5):
            runner.poll()
        for _ in range(2):
            with pytest.raises(RunError, match="ZeroDivisionError"):
                runner.finish()


def test_a_slow_reward_runs_on_this_thread_while_sampling_goes_on_and_changes_nothing(monkeypatch):
    calls, drew = [], threading.Event()

    def reward(prompts, completions, log_metric, **_):
        drew.clear()
        overlapped = prompts[0] == "p1" and drew.wait(30)  # p1 ends first
        calls.append(
            ("".join(prompts[::2]), overlapped, threading.current_thread() is threading.main_thread())
        )
        log_metric("length", statistics.fmean(map(len, completions)))
        return [len(text) for text in completions]

    def on_tokens(count):
        drew.set()
        time.sleep(0.002)  # so that a tiny model cannot finish before the reward begins

    monkeypatch.setattr("offbeat.rewards.scorer.SLOW_SECONDS", -1)
    monkeypatch.setattr("offbeat.models.architectures.end_tokens", lambda *_: frozenset())
    with Scorer([Reward(reward)]) as scorer:
        runner = RolloutRunner({"policy": tiny.engine(tiny.model(), on_tokens)}, scorer)
        whole, early = (runner.run(answers([200, 1, 200])) for _ in range(2))
    assert calls == [("p0p1p2", False, True), ("p1", True, True), ("p0p2", False, True)]
    assert [group for group, _ in early] == [group for group, _ in whole]
    assert early[0][1] == pytest.approx(whole[0][1])
