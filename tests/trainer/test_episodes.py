"""Whole runs of episodes with several turns, on a random model."""

import json

import pytest
import tiny
from agents_support import add, save_caller
from runs_support import assert_same_run, train, weights

import offbeat
from offbeat.commands import check
from offbeat.commands.sample import sample
from offbeat.config import load_config
from offbeat.errors import InputError
from offbeat.trainer import launch

CODE = """
import random, time

clock = random.SystemRandom()


class Sums:
    def reset(self, **row):
        self.total, self.target = 0, random.randrange(100)
        return f" Reach {self.target}."

    def add(self, a: int, b: int) -> int:
        '''Add.

        Args:
            a: One.
            b: Another.
        '''
        time.sleep(clock.choice([0, 0, 0, 0.03]))  # so that no two runs have the same batches
        self.total += a + b
        return self.total + random.randrange(3)

    def get_reward(self):
        return self.total % 2


class Game:
    def reset(self, seed=None):
        self.turns = 0
        return f"Game {seed % 100}.", {}

    def step(self, action):
        self.turns += 1
        return f"Turn {self.turns}.", float(action[:1] < "<") / 4, self.turns == 4, False, {}
"""


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def sums(settings, caller, tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    rollout = {"prompts": 2, "group_size": 4, "max_tokens": 400, "turn_tokens": 5, "max_turns": 4}
    return settings | {
        "model": caller,
        "environment": f"{tmp_path}/code.py:Sums",
        "reward": None,
        "rollout": rollout,
    }


@pytest.fixture
def game(sums, tmp_path):
    return sums | {"environment": None, "gym": f"{tmp_path}/code.py:Game", "data": {}, "eval": {"limit": 3}}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"speed.path": "plain"},
        {"lora": {"rank": 2}, "algorithm": "gspo"},
        {"algorithm": "dapo"},
        {"dtype": "bfloat16"},
    ],
    ids=str,
)
def test_the_learner_agrees_with_the_sampler_over_four_turns_and_after_each_update(game, changes):
    run = train(game, **changes, **{"optim.lr": 1e-2, "log.kl_share": 1})
    for row in run.metrics:
        assert row["sampler_gap"] < (0.05 if "dtype" in changes else 1e-4) and row["grad_norm"] > 0
        assert (row["turns"], row["stop/done"], row["clip_fraction"] < 0.5) == (4, 1, True)
        assert row["response_length"] <= 20 and row["seconds/tools"] > 0
    assert run.metrics[0]["kl"] < 1e-4 and run.evals[-1]["eval/episodes/turns"] == 4


@pytest.mark.parametrize("dtype", tiny.BATCH_INVARIANT)
def test_a_resume_is_exact_however_long_the_tools_take(sums, tmp_path, dtype):
    sums |= {
        "schedule": {"sync_interval": 2, "sync_offset": 1},
        "steps": 4,
        "checkpoint": {"every": 1, "keep": 4},
        "dtype": dtype,
    }
    whole, broken = train(sums), train(sums, output=str(tmp_path / "broken"))
    assert max(row["tools/calls"] for row in whole.metrics) > 1
    for folder in sorted(broken.path.glob("checkpoints/step-*"))[1:]:
        (folder / "checkpoint.json").unlink()
    (broken.path / "run.json").write_text(
        (broken.path / "run.json").read_text().replace("finished", "failed")
    )
    assert_same_run(launch.resume(broken.path), whole)


def test_episodes_take_an_automatic_interval_and_centering_and_resume_exactly(sums, tmp_path):
    sums |= {
        "schedule": {"sync_interval": "auto"},
        "algorithm": "trl-async",
        "optim": {"lr": 1e-5},
        "steps": 5,
    }
    sums["checkpoint"] = {"every": 2, "keep": 3}
    whole, broken = train(sums), train(sums, output=str(tmp_path / "broken"))
    assert [row["sync_interval"] for row in whole.metrics] == [1, 2, 2, 4, 4]
    # Counting a tool's tokens, which have no old log-probs, would make the drift large.
    assert 0 < max(row["sampler_drift"] or 0 for row in whole.metrics) < 0.01
    for folder in sorted(broken.path.glob("checkpoints/step-*"))[1:]:
        (folder / "checkpoint.json").unlink()
    record = broken.path / "run.json"
    record.write_text(record.read_text().replace("finished", "failed"))
    assert_same_run(launch.resume(broken.path), whole)


def test_a_sampled_file_trains_as_the_offline_run_does(sums, tmp_path):
    sample(load_config(sums), file := tmp_path / "episodes.jsonl")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    for row in rows:
        assert (
            len(row["token_ids"]) == len(row["logprobs"]) == len(row["loss_mask"])
            and "Reach" in row["prompt"]
        )
        assert row["turns"] == sum(message["role"] == "assistant" for message in row["messages"])
    live = train(sums, **{"schedule.offline": True})
    replayed = train(
        sums, environment=None, output=str(tmp_path / "replayed"), data={"train": None, "rollouts": str(file)}
    )
    assert list(replayed.rollouts()) == list(live.rollouts()) == rows
    assert all(tensor.equal(weights(live)[name]) for name, tensor in weights(replayed).items())
    file.write_text(json.dumps(rows[0] | {"loss_mask": [1]}))
    with pytest.raises(InputError, match="line 1: loss_mask is"):
        train(sums, output=str(tmp_path / "bad"), data={"rollouts": str(file)})


def test_mel_reads_whole_transcripts_and_replays_from_the_same_state(sums):
    run = train(sums, mel={"max_tokens": 4, "control": True}, steps=2)
    lessons = list(run.lessons())
    assert any("Assistant calls: " in one["right"] and "\nTool: " in one["right"] for one in lessons)
    assert any((one["replay"] or "").startswith("Assistant") for one in lessons)


def test_python_tools_train_resume_evaluate_and_report(sums):
    def reward(completions, **columns):
        return [len(messages) for messages in completions]

    run = offbeat.train(sums, environment=None, tools=[add], reward=reward, steps=1, **{"data.holdout": 0.2})
    assert offbeat.resume(run, steps=2).metrics[1]["tools/calls"] > 0
    assert offbeat.evaluate(run)["eval/holdout/turns"] == run.evals[-1]["eval/holdout/turns"]
    assert "&lt;|im_start|&gt;tool" in (run.path / "report.html").read_text()
    with pytest.raises(InputError, match="Pass it as tools="):
        offbeat.resume(run.path, steps=3, reward=reward)


def test_check_shows_the_tools_and_resets_one_environment(sums, game):
    shown = check.describe(check.check(load_config(sums)))
    assert '{"name": "add", "description": "Add."' in shown and "what is 0 + 0? Reach " in shown
    assert "| Game " in check.describe(check.check(load_config(game)))

    class Broken:
        def reset(self, seed):
            return "only text"

    with pytest.raises(InputError, match=r"reset returned 'only text', not \(text, info\)"):
        check.check(load_config(game, {"gym": Broken}))


def test_an_agent_written_with_openai_agents_trains(sums):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    async def solve(row, base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            model = agents.OpenAIResponsesModel("policy", client)
            agent = agents.Agent("adder", instructions="Add.", tools=[agents.function_tool(add)], model=model)
            try:
                return len((await agents.Runner.run(agent, row["question"], max_turns=3)).raw_responses) / 3
            except agents.MaxTurnsExceeded:
                return 0
            except agents.ModelBehaviorError:  # the turn was cut off
                return -1

    run = train(sums, environment=None, agent=solve, steps=2)
    for row in run.metrics:
        assert row["sampler_gap"] < 1e-4 and row["grad_norm"] > 0 and row["turns"] > 1
        assert (row["rows_per_episode"], row["stop/error"]) == (1, 0)
