"""A failure never looks like a success, in training or in an evaluation."""

import itertools

import openai
import pytest
from agents_support import END, Scripted, add, call, play, save_caller

from offbeat.config import load_config
from offbeat.envs import Sampling
from offbeat.envs.runner import RolloutRunner
from offbeat.errors import InputError
from offbeat.evals.episodes import evaluate_sets
from offbeat.inputs.reading import open_inputs
from offbeat.records import Problem, Score, Trajectory, Turn
from offbeat.rewards import Scorer
from offbeat.rewards.failures import with_penalties
from offbeat.samples import Sample

FAILED = Score(None, parts={"r": None}, error="r: it raised", failed=("r",))
UNREACHED = Score(None, parts={"r": None}, error="r: no answer")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


def scores(*values):
    return [one if isinstance(one, Score) else Score(one, parts={"r": one}) for one in values]


@pytest.mark.parametrize(
    ("group", "on_error", "expected"),
    [
        ((1, FAILED), "lowest", [1, 0]),
        ((-1, -3, FAILED), "lowest", [-1, -3, -3]),
        ((FAILED, FAILED), "lowest", [-7, -7]),
        ((-1, UNREACHED, None, FAILED), "lowest", [-1, None, None, -1]),
        ((1, UNREACHED, FAILED), -2.0, [1, None, -2]),
        ((1, FAILED), "skip", [1, None]),
    ],
)
def test_what_a_failure_is_worth(group, on_error, expected):
    found = with_penalties(scores(*group), on_error, step=scores(-7, 2, *group))
    assert [score.reward for score in found] == [score.parts["r"] for score in found] == expected


@pytest.mark.parametrize("value", ["lowset", True, float("nan"), 1e300, None, [0]])
def test_on_error_is_checked(value):
    with pytest.raises(InputError, match="lowest, skip or a"):
        load_config({"on_error": value})


def in_turn(*texts):
    """A turn that is each of these texts in one episode after another."""
    cycle = itertools.cycle(texts)
    return lambda request: next(cycle) + END


class Game:
    """The move is the final reward. `wait` goes on, and anything else is illegal."""

    def reset(self, seed=None):
        return "Move.", {}

    def step(self, action):
        return ("Go on.", 0, False, False, {}) if "wait" in action else ("", int(action), True, False, {})


def games(model, *moves, **limits):
    rollout = {"group_size": len(moves), "concurrency": 1, "max_turns": 1} | limits
    return play([in_turn(*moves)], model, gym=Game, reward=None, rollout=rollout)[0]


def test_an_illegal_move_counts_in_the_baseline_and_the_reward(model):
    batch = games(model, "1", "x", "x", "x", "x")
    assert batch.groups[0].rewards == [1, 0, 0, 0, 0]
    assert [batch.metrics[key] for key in ("reward", "reward/gym", "reward_errors")] == [0.2, 0.2, 4]


@pytest.mark.parametrize(
    ("move", "limits", "reason"),
    [
        ("x", {}, "error"),
        ("wait" * 20, {"max_tokens": 40}, "max_tokens"),
        ("wait", {"max_tokens": 8, "max_turns": 9}, "max_tokens"),
        ("wait", {}, "max_turns"),
    ],
)
def test_no_way_out_of_a_game_beats_losing_it(model, move, limits, reason):
    batch = games(model, "-1", move, **limits)
    assert batch.groups[0].rewards == [-1, -1] and batch.metrics[f"stop/{reason}"] == 0.5


def test_a_limit_in_every_episode_does_not_stop_the_run(model):
    assert games(model, "wait" * 20, "wait" * 20, max_tokens=40).groups[0].rewards == [0, 0]


def test_the_model_is_not_blamed_for_a_reset(model):
    resets = itertools.count()

    class Flaky(Game):
        def reset(self, seed=None):
            return "Move." * (1 // next(resets) + 1), {}

    batch, _ = play(["-1" + END], model, gym=Flaky, reward=None, rollout={"group_size": 2, "concurrency": 1})
    assert batch.groups[0].rewards == [None, -1]


@pytest.mark.parametrize(
    "reward",
    [
        lambda solution_str: int(solution_str),
        lambda completions: list(map(int, completions)),
        lambda completions: [float(text.replace("x", "nan")) for text in completions],
    ],
)
def test_an_answer_on_which_a_reward_fails_is_the_worst(model, reward):
    config = load_config({"model": model, "reward": reward, "data.train": [{"prompt": "Hi"}]})
    with open_inputs(config) as inputs:
        tokenizer, [prompt] = inputs.renderer.tokenizer, inputs.train
        episode = inputs.envs.rollout(prompt, [0, 1, 2], Sampling(9, 1.0), 0)
        next(episode)
        grade = episode.send([Sample(tokenizer.encode(text), None, False) for text in ("-1", "x", "-2")])

        def graded():
            return (yield grade)[0]

        assert [score.reward for score in RolloutRunner({}, inputs.scorer).run(graded())] == [-1, -2, -2]


def evaluate(model, turns, rows, earlier=(), **settings):
    config = load_config({"model": model, "data.eval": {"s": rows}, "rollout.concurrency": 1}, settings)
    with open_inputs(config, for_training=False) as inputs:
        runner = RolloutRunner({"policy": Scripted(inputs.renderer.tokenizer, turns)}, inputs.scorer)
        earlier = [{f"eval/s/{key}": value for key, value in row.items()} for row in earlier]
        metrics = runner.run(evaluate_sets(inputs.eval, inputs.envs, inputs.config, 0, earlier)).metrics
    return {key.removeprefix("eval/s/"): value for key, value in metrics.items()}


def ask(base_url, api_key):
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        return client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize("gold", [{}, {"answer": "3"}])
def test_an_agent_that_runs_out_of_turns_has_not_solved_its_problem(model, gold):
    def agent(row, base_url, api_key):
        for _ in range(row["turns"]):
            ask(base_url, api_key)
        return 1

    rows = [{"prompt": f"Hi {n}", "turns": 2 if n < 4 else 1} | gold for n in range(5)]
    found = evaluate(model, ["3" + END], rows, agent=agent, **{"rollout.max_turns": 1})
    assert [found[key] for key in ("accuracy", "reward", "reward/agent")] == [0.2] * 3
    assert (found["problems"], found["errors"]) == (5, 4)


def test_crashes_never_raise_the_mean_of_negative_rewards(model):
    def after(earlier, *moves):
        rows = [{"prompt": f"Game {n}."} for n in range(len(moves))]
        return evaluate(model, [in_turn(*moves)], rows, earlier, gym=Game, reward=None)

    first = after([], "-1", "-4", "x")
    assert first["reward"] == first["reward/gym"] == -3
    crashed = after([first], "x", "x", "x")
    assert [crashed[key] for key in ("reward", "reward/gym", "accuracy", "errors")] == [None, None, 0, 3]
    assert after([first, crashed], "-1", "x", "x")["reward"] == -3  # and not the survivor's −1


def test_a_tool_that_always_raises_is_named_and_counted(model, caplog):
    def search() -> str:
        """Search."""
        raise OSError("the index is gone")

    rows = [{"prompt": f"Hi {n}", "answer": "3"} for n in range(9)]
    found = evaluate(
        model, [call("search") + call(a=1, b=2) + END, "3" + END], rows, tools=[add, search], reward="exact"
    )
    assert (found["tools/calls"], found["tools/errors"]) == (2, 1)
    [warning] = [message for message in caplog.messages if "in a row" in message]
    assert "search raised OSError: the index is gone" in warning


def test_warnings_count_every_broken_episode(caplog):
    problem = Problem("", origin="a new episode")
    outcomes = [{"env_reward": 1.0}, *[{"failure": "step raised", "turns": [Turn(0, 0, 0)]}] * 50]
    with Scorer([]) as scorer:
        for _ in range(12):
            scorer.score([Trajectory(problem, "", env="gym", **outcome) for outcome in outcomes])
    assert "50 failures" in caplog.messages[0] and "600 times" in caplog.messages[-1]
    assert len(caplog.messages) < 10


def test_text_that_an_agent_returns_reaches_every_kind_of_reward(model):
    seen = {}

    def agent(row, base_url, api_key):
        return ask(base_url, api_key).choices[0].message.content + " is final"

    def trl(completions):
        seen["trl"] = [message["content"] for message in completions[0]]
        return [1]

    def verl(solution_str):
        seen["verl"] = solution_str
        return 1

    def openrlhf(queries, prompts, labels):
        seen["openrlhf"] = queries[0].removeprefix(prompts[0])
        return [1]

    batch, _ = play(["3" + END], model, agent=agent, reward=[trl, verl, openrlhf])
    assert seen == {"trl": ["3", "3 is final"], "verl": "3 is final", "openrlhf": "3 is final"}
    assert len(batch.groups[0].trajectories[0].messages) == 1  # the model wrote no more
