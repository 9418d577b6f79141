"""Rewards for each turn, and advantages for each turn or token."""

import json

import numpy as np
import pytest
from agents_support import END, play, save_caller
from chat_support import assistant, user

from offbeat.algorithms import Objective
from offbeat.algorithms.turns import observations, returns
from offbeat.config import Algorithm, Reward
from offbeat.errors import InputError, RunError
from offbeat.formats.batches import from_line, to_line
from offbeat.formats.lines import rollout_lines
from offbeat.records import Group, Problem, Score, Segment, Trajectory, turns_of
from offbeat.report import transcripts
from offbeat.rewards import Scorer


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


def episode(seen, reward, turn_rewards=()):
    """Each turn has two tokens, and answers one letter of `seen`, which takes one."""
    messages = [message for letter in seen for message in (user(letter), assistant("go"))]
    mask = ([False, True, True] * len(seen))[1:]
    segments = [Segment([0], list(range(len(mask))), loss_mask=mask)]
    turns = turns_of(segments, turn_rewards)
    return Trajectory(
        Problem(seen[0]), "go", segments, turns, "done", Score(reward), env="gym", messages=messages[1:]
    )


def advantages(episodes, **algorithm):
    samples = Objective(Algorithm.parse(algorithm)).train_samples([Group(Problem(""), episodes)], 9, 1.0, 0)
    return [one.advantage for one in samples]


def test_the_worked_example_of_gigpo():
    found = advantages(
        [episode("ax", 1), episode("bx", 0), episode("cy", 0), episode("dx", None)], name="gigpo"
    )
    assert np.array(found) == pytest.approx(
        np.array([[2, 2, 0, 3.5, 3.5], [-1, -1, 0, -2.5, -2.5], [-1, -1, 0, -1, -1]]) / 3
    )


def test_gigpo_tells_episodes_of_equal_reward_apart_and_a_state_may_come_twice():
    assert returns([1, 0, 2], 0.5) == [1.5, 1, 2]
    # The returns from "a" are 1, 0.5 and 1, whose mean is 5/6.
    found = advantages([episode("ab", 1, [1, 0]), episode("aa", 1, [0, 1])], name="gigpo", discount=0.5)
    assert np.array(found) == pytest.approx(np.array([[1, 1, 0, 0, 0], [-2, -2, 0, 1, 1]]) / 6)
    assert advantages([episode("ab", 0.9, [0.3, 0.6])] * 7, name="gigpo") == []


def test_your_advantage_may_give_a_value_for_the_episode_each_turn_or_each_token():
    def mine(rewards, turn_rewards, observations, token_ids):
        assert observations[0] == ["a", "b"]
        return [rewards[0], turn_rewards[1], token_ids[2]]

    episodes = [episode("ab", 3), episode("ab", 1, [0.25, None]), episode("ab", 0)]
    assert advantages(episodes, advantage=mine) == [3, [0.25, 0.25, 0, 0.75, 0.75], [0, 1, 0, 3, 4]]
    with pytest.raises(InputError, match=r"gave shape \[3\] for an episode of 2 turns and 4 tokens"):
        advantages(episodes, advantage=lambda rewards: [[1, 2, 3]] * len(rewards))


def test_a_games_rewards_and_observations_reach_its_turns_and_the_reader(caller):
    class Stairs:
        at = 0

        def reset(self, seed):
            return "at 0", {}

        def step(self, action):
            self.at += 1
            return f"at {self.at % 2}", self.at / 4, self.at == 3, False, {}

    batch, _ = play([f"up{END}"], caller, gym=Stairs, reward=None, data={"train": None})
    assert observations(batch.groups[0].trajectories[0]) == ["at 0", "at 1", "at 0"]
    [line] = rollout_lines(batch)
    labels = [
        x.label for x in transcripts.turns(line["messages"], rewards=line["turn_rewards"]) if x.by_model
    ]
    assert labels == ["turn 1 · reward 0.25", "turn 2 · reward 0.5", "turn 3 · reward 0.75"]


def returning(value):
    def agent(row, base_url, api_key):
        import openai

        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            for messages in ([user("a")], [user("b")], [user("a"), assistant("x"), user("c")]):
                client.chat.completions.create(model="policy", messages=messages)
        return value

    return agent


def test_an_agents_dict_gives_rewards_for_its_turns_and_metrics(caller, tmp_path):
    value = {
        "turn_rewards": [0.5, None, -0.25],
        "text": "3",
        "searches": np.int64(2),
        "note": "fine",
        "kl": True,
    }
    batch, _ = play([f"x{END}"], caller, agent=returning(value))
    [one] = batch.groups[0].trajectories
    assert one.score.parts == {"exact": 1, "agent": 0.25} and one.score.extra["note"] == "fine"
    assert (batch.metrics["searches"], batch.metrics["user/kl"]) == (2, 1) and "note" not in batch.metrics
    [waited] = from_line(json.loads(json.dumps(to_line(batch))), tmp_path).groups[0].trajectories
    assert waited.turns == one.turns and [turn.segment for turn in one.turns] == [0, 1, 0]
    assert observations(waited) == observations(one) and len(set(observations(one))) == 3


def test_the_reward_in_an_agents_dict_is_the_whole_reward(caller):
    batch, _ = play([f"x{END}"], caller, agent=returning({"reward": 0.5, "text": "3"}))
    assert batch.groups[0].rewards == [0.5]
    with pytest.raises(RunError, match="one for each of its 3 turns"):
        play([f"x{END}"], caller, agent=returning({"turn_rewards": [1]}))


def test_the_numbers_of_a_verl_style_reward_become_metrics():
    def one(solution_str):
        return {"score": 1, "acc": solution_str == "a", "pred": "7", "broken": float("nan")}

    def batch(solution_strs):
        return [{"score": 1, "size": len(text)} for text in solution_strs]

    with Scorer([Reward(one), Reward(batch)]) as scorer:
        _, logged = scorer.score([Trajectory(Problem("?"), text) for text in ("a", "bcd")])
    assert logged == {"acc": 0.5, "size": 2}
