"""Tools, environments and games, when they work and when they do not."""

import asyncio
import itertools
import random
import signal
import sqlite3
import sys
import threading
import time
from random import random as early_copy

import numpy as np
import pytest
from agents_support import END, add, call, play, play_one, save_caller

from offbeat.errors import InputError, RunError

EIGHT = {"rollout.group_size": 8}
ANSWER = "3" + END


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


def results(completion):
    return [message["content"] for message in completion.messages if message["role"] == "tool"]


def fails() -> None:
    """Fail."""
    raise KeyError("no such thing")


async def leaves() -> None:
    """Leave."""
    sys.exit(3)


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ('<tool_call>{"name": "add", "arguments": {a: 1}</tool_call>', "JSON"),
        ('<tool_call>{"arguments": {}}</tool_call>', "name"),
        (call(a=1, b=2).removesuffix("</tool_call>"), "clos"),
        (call("subtract"), "no tool called subtract. The tools are: add, fails, leaves"),
        (call(a=1), "b: Field required"),
        (call("fails"), "KeyError: 'no such thing'"),
        (call("leaves"), "SystemExit: 3"),
    ],
)
def test_a_bad_call_gets_an_error_and_is_counted(model, turn, cause):
    done, _ = play_one([turn + END, ANSWER], model=model, tools=[add, fails, leaves])
    assert results(done)[0].startswith("Error: ") and cause in results(done)[0]
    assert (done.tool_calls, done.tool_errors, done.score.reward) == (1, 1, 1)


def test_results_come_in_call_order_and_a_tool_may_set_an_alarm(model):
    async def slow() -> str:
        """Wait."""
        await asyncio.sleep(0.05)
        return "slow"

    def alarmed() -> list:
        """Set an alarm."""
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, lambda *_: None))
        return [("row", 1)]

    turn = call("slow") + call(a=1, b=2) + call("alarmed") + END
    done, _ = play_one([turn, ANSWER], model=model, tools=[add, slow, alarmed])
    assert results(done) == ["slow", "3", "[('row', 1)]"]


def test_a_tool_that_hangs_holds_up_only_its_own_episode(model):
    counter, release, events = itertools.count(), threading.Event(), []

    def work() -> None:
        """Work."""
        if next(counter) == 0:
            release.wait()

    def answer(request):
        events.append(len(request.prompt_ids))
        return ANSWER

    turns = [call("work") + END] * 2 + [answer]
    batch, _ = play(
        turns, model=model, tools=[work], **EIGHT, **{"rollout.tool_timeout": 1, "rollout.tool_threads": 2}
    )
    release.set()
    late = [results(done)[0] for done in batch.groups[0].trajectories if done.tool_errors]
    assert late == ["Error: work did not answer within 1 s"] and batch.metrics["reward"] == 1
    assert events[:7] == [min(events)] * 7 and events[7] > events[0]  # seven had ended before it went on


class Counter:
    """It is written as for TRL, and its `reset` forgets the count."""

    made = closed = 0

    def __init__(self):
        self.count, self.done, self.database = 0, False, sqlite3.connect(":memory:")
        type(self).made += 1

    def reset(self, **row):
        row["tags"].clear()
        return f" Count to {row['answer']}."

    def step(self) -> int:
        """Count one more."""
        self.count = self.database.execute("select ? + 1", [self.count]).fetchone()[0]
        self.done = self.count == 2
        return self.count

    async def get_reward(self):
        return self.count / 4

    def close(self):
        self.database.close()
        type(self).closed += 1


def counted(kind):
    return type(kind.__name__, (kind,), {"made": 0, "closed": 0})


ROWS = {"data.train": [{"prompt": "Hi.", "answer": "2", "tags": ["a"]}]}


def test_each_episode_has_a_fresh_environment_that_rewards_can_see(model):
    kind, seen = counted(Counter), {}

    def reward(environments, **given):
        seen.update(given, closed=kind.closed)
        return [environment.count for environment in environments]

    turns = [call("step") + END, call("step") + call("step") + END]
    batch, engine = play(turns, model=model, environment=kind, tools=[add], reward=reward, **EIGHT, **ROWS)
    assert batch.groups[0].rewards == [2.5] * 8 and batch.metrics["reward/Counter"] == 0.5
    assert (kind.made, seen["closed"], kind.closed, batch.metrics["stop/done"]) == (8, 0, 8, 1)
    assert results(batch.groups[0].trajectories[7]) == ["1", "2", "Error: the episode is over"]
    assert (seen["prompts"][0], seen["tags"][0], seen["completions"][0][1]["content"]) == (
        "Hi. Count to 2.",
        ["a"],
        "1",
    )
    prompt = engine.tokenizer.decode(engine.requests[0].prompt_ids)
    assert '"step"' in prompt and '"add"' in prompt and "close" not in prompt and "get_reward" not in prompt


def test_no_more_environments_are_open_than_concurrency_allows(model):
    most = []

    class Watched(counted(Counter)):
        def reset(self, **row):
            most.append(self.made - self.closed)

    play(
        [call("step") + END],
        model=model,
        environment=Watched,
        reward=None,
        **EIGHT,
        **{"rollout.concurrency": 1},
    )
    assert most == [1] * 8


@pytest.mark.parametrize(("method", "reward"), [("reset", None), ("get_reward", 0)])
def test_a_broken_environment_is_reported_and_closed(model, method, reward, caplog):
    counter = itertools.count()

    def breaks(self, **row):
        if next(counter) in failing:
            raise OSError("the disk is gone")

    kind, failing = type("Shop", (counted(Counter),), {method: breaks}), [3]
    batch, _ = play([ANSWER], model=model, environment=kind, **EIGHT, **ROWS)
    assert sorted(batch.groups[0].rewards, key=str) == [0] * 7 + [reward] and kind.closed == 8
    assert (
        batch.metrics["stop/error"] == 1 / 8 and f"{method} raised OSError: the disk is gone" in caplog.text
    )
    failing = range(99)
    with pytest.raises(
        RunError, match=r"Shop broke in every episode\. On row 1: .* the disk is gone \(test_"
    ):
        play([ANSWER], model=model, environment=kind, **EIGHT, **ROWS)
    assert kind.closed == 16


def test_a_group_starts_from_one_state_and_episodes_keep_their_own_draws(model):
    pauses = itertools.cycle([0, 0.02, 0.01])

    def draws():
        time.sleep(next(pauses))
        return str([random.randint(0, 10**6), early_copy(), np.random.randint(10**6)])

    class Dice:
        def reset(self, **row):
            return draws()

        async def roll(self) -> str:
            """Roll."""
            return draws()

    def states(step):
        batch, _ = play(
            [call("roll") + END, ANSWER], model, step, environment=Dice, **EIGHT, **{"rollout.prompts": 2}
        )
        return [
            {(done.problem.prompt, *results(done)) for done in group.trajectories} for group in batch.groups
        ]

    before, randint = random.getstate(), random.randint
    first, second = states(0)
    assert len(first) == len(second) == 1 and first != second
    assert states(0) == [first, second] != states(1)
    assert random.getstate() == before and random.randint is randint


def test_a_row_chooses_its_environment_and_needs_no_prompt(model):
    class Other:
        def reset(self, secret):
            return f"Say {secret}."

        def get_reward(self):
            return 7

    rows = [{"environment": "count", "answer": "2", "tags": []}, {"environment": "other", "secret": 5}]
    settings = {"environment": {"count": Counter, "other": Other}, "reward": None, "rollout.prompts": 2}
    batch, _ = play([ANSWER], model=model, **settings, **{"data.train": rows})
    found = {(group.trajectories[0].problem.prompt, group.rewards[0]) for group in batch.groups}
    assert found == {(" Count to 2.", 0), ("Say 5.", 7)}
    with pytest.raises(
        InputError, match=r"row 1: its `environment` column holds 'cuont'.*Did you mean count"
    ):
        play([ANSWER], model=model, **settings, **{"data.train": [{"environment": "cuont"}]})


def undocumented(a: int):
    return a


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [undocumented]}, "undocumented cannot be described.*docstring"),
        ({"tools": [add, add]}, "two tools are called add"),
        ({"tools": "add"}, "a tool is my_file.py:name"),
        ({"tools": "python:add"}, "Pass it as tools="),
        ({"environment": threading.Event}, "Event has no method reset"),
        ({"gym": undocumented}, "gym: undocumented cannot be called"),
        ({"agent": undocumented}, r"run\(row, base_url, api_key\)"),
        ({"gym": dict, "tools": [add]}, "tools and gym cannot be combined"),
    ],
)
def test_unusable_code_is_refused_before_the_model_is_opened(settings, message):
    with pytest.raises(InputError, match=message):
        play([], model="/no/such/model", **settings)
