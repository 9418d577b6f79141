"""Mixes, epochs, generators, data frames, and the supervised warm start."""

import itertools
import json
import random

import datasets
import pandas
import pytest
import tiny
import transformers
from agents_support import END, add, call, save_caller
from runs_support import assert_same_run, train

import offbeat
from offbeat.commands import check
from offbeat.config import load_config
from offbeat.errors import InputError
from offbeat.trainer import launch
from offbeat.trainer.setup import set_up


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr("offbeat.api.write_run_report", lambda run: None)


def prompts(run):
    return [row["prompt"] for row in run.rollouts()][:: run.config.rollout.group_size]


def test_a_mix_gives_each_source_its_share_template_reward_and_metrics(settings, tmp_path):
    def length(completions, label, **columns):
        assert None not in label
        return [len(text) for text in completions]

    rows = [{"body": f"note {i}", "label": "x"} for i in range(5)]
    mix = {
        "sums": {"source": settings["data"]["train"], "weight": 3},
        "notes": {"source": rows, "reward": [length, "exact"], "template": "label {body}"},
    }
    settings |= {
        "data": {"mix": mix, "holdout": 0.2, "eval": {"notes": rows[:2]}},
        "rollout": {"prompts": 4, "group_size": 2, "max_tokens": 4},
    }
    run = offbeat.train(settings, steps=2)
    run = offbeat.resume(run, steps=4)
    for row in run.metrics:
        assert (row["source/sums/prompts"], row["source/notes/prompts"]) == (3, 1)
        assert (
            row["source/notes/reward"] == row["reward/length"] and "source/notes/reward/starts_low" not in row
        )
    notes = {row["prompt"] for row in run.rollouts() if row["source"] == "notes"}
    assert notes == {"label note 2", "label note 3", "label note 4"}  # the first two are scored
    assert run.evals[0].keys() >= {"eval/notes/reward/length", "eval/holdout/source/sums/accuracy"}
    assert offbeat.evaluate(run) == {key: value for key, value in run.evals[-1].items() if key != "version"}
    assert_same_run(run, train(settings, steps=4, output=str(tmp_path / "whole")), evals=False)
    assert len(check.check(load_config(settings, {"output": None}))["problems"]) == 15


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            {"mix": {"a": {"source": "arithmetic", "wieght": 2}}},
            r"data\.mix\.a\.wieght\. Did you mean data\.mix\.a\.weight",
        ),
        ({"mix": {"a": {"weight": 2}}}, r"data\.mix\.a has no source"),
        ({"mix": {"a": "arithmetic"}, "train": "arithmetic"}, "takes the place of"),
        ({"mix": {"a": "arithmetic", "b": [{"prompt": "x"}]}}, r"data\.mix\.b has none"),
        ({"train": lambda: [1]}, "each row must be a dict"),
        ({"train": lambda: [{"prompt": "x", "answer": 1}]}, "never end"),
    ],
)
def test_bad_sources_are_refused(tiny_model, data, message):
    with (
        pytest.raises(InputError, match=message),
        set_up(load_config({"model": tiny_model, "data": data, "epochs": 1})),
    ):
        pass


def test_epochs_decide_the_steps_and_reach_rewards(settings):
    seen = {}

    def reward(completions, trainer_state, **columns):
        seen[trainer_state.global_step] = trainer_state.epoch, trainer_state.max_steps
        return [0] * len(completions)

    run = offbeat.train(settings, reward=reward, epochs=1)
    assert run.config.steps == 4 and len(set(prompts(run))) == 10 and seen[2] == (pytest.approx(0.6), 4)
    assert len(offbeat.resume(run, epochs=1.5).metrics) == 5
    assert len(offbeat.resume(run, steps=6).metrics) == 6


GENERATOR = """
import itertools, random

def sums(seed):
    for index in itertools.count():
        yield {"question": f"{seed + index} {random.random()}", "answer": "1"}
"""


def test_a_generator_never_repeats_and_stays_far_from_evaluation(settings, tmp_path):
    (tmp_path / "sums.py").write_text(GENERATOR)
    settings |= {"data": dict.fromkeys(("train", "eval"), f"{tmp_path}/sums.py:sums"), "eval": {"limit": 3}}
    state = random.getstate()
    run = launch.resume(train(settings, steps=2).path, {"steps": 4})
    numbers = [int(text.split()[0]) for text in prompts(run)]
    assert numbers == list(range(numbers[0], numbers[0] + 12)) and random.getstate() == state
    held = json.loads((run.path / "answers/eval/000000.jsonl").read_text().splitlines()[0])
    assert abs(int(held["prompt"].split()[0]) - numbers[0]) > 10**6
    assert_same_run(run, train(settings, steps=4, output=str(tmp_path / "whole")), evals=False)


def test_an_endless_iterator_is_read_only_as_far_as_needed(settings):
    def rows():
        return ({"question": f"number {index}", "answer": "1"} for index in itertools.count())

    run = offbeat.train(settings, data={"train": rows(), "holdout": 0.003}, steps=1)
    assert run.evals[0]["eval/holdout/problems"] == 3
    with pytest.raises(InputError, match="Pass it again"):
        offbeat.resume(run.path, steps=2)
    offbeat.resume(run, steps=2)
    assert len(set(prompts(offbeat.resume(run.path, data={"train": rows()}, steps=3)))) == 9


def test_frames_and_dataset_dicts_give_their_rows():
    rows = [{"question": "a", "answer": 1}, {"question": "b", "answer": None}]
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(rows), test=datasets.Dataset.from_list(rows[:1])
    )
    for source in (pandas.DataFrame(rows), splits, iter(rows)):
        assert load_config({"data.train": {"path": "a/b"}}, {"data.train": source}).data.train == rows
    assert (
        load_config({"data": splits}).data
        == load_config({"data": {"train": rows, "eval": {"test": rows[:1]}}}).data
    )


def test_the_supervised_loss_is_the_mean_over_the_answers_tokens(settings):
    rows = [
        {"prompt": "one", "completion": "a long answer", "answer": "7"},
        {"prompt": "two", "answer": "42"},
    ]
    run = train(settings, algorithm="sft", steps=3, **{"data.train": rows, "rollout.prompts": 2})
    tokenizer, model = tiny.tokenizer(), tiny.model()
    pairs = [("one", "a long answer"), ("two", "42")]
    logprobs = [
        tiny.reference_logprobs(model, tokenizer.encode(p), [*tokenizer.encode(a), tiny.END])
        for p, a in pairs
    ]
    assert run.metrics[0]["loss"] == pytest.approx(
        -sum(part.sum().item() for part in logprobs) / 17, rel=1e-5
    )
    assert run.metrics[2]["loss"] < run.metrics[0]["loss"] and run.metrics[0]["tokens"] == 17


def test_supervised_messages_train_every_assistant_turn_as_an_episode_would_have_it(settings, tmp_path):
    asks = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    roles = ["system", "user", "assistant", "tool", "assistant"]
    messages = [
        {"role": role, "content": text}
        for role, text in zip(roles, ["Be good.", "Hi", "", "3", "It is 3."], strict=True)
    ]
    messages[2]["tool_calls"] = [asks]
    folder = save_caller(tmp_path / "caller")
    run = train(
        settings,
        model=folder,
        algorithm="sft",
        tools=[add],
        steps=1,
        **{"data.train": [{"messages": messages}]},
    )
    row, decode = next(run.rollouts()), transformers.AutoTokenizer.from_pretrained(folder).decode
    written = call(a=1, b=2).replace("{", "\n{", 1).replace("</", "\n</")
    assert (
        decode(list(itertools.compress(row["token_ids"], row["loss_mask"]))) == f"{written}{END}It is 3.{END}"
    )
    whole = decode(row["prompt_ids"] + row["token_ids"])
    assert '"name": "add", "description"' in whole and whole.count("Be good.") == 1
    assert whole.endswith(
        f"Hi{END}\n<|im_start|>assistant\n{written}{END}\n"
        f"<|im_start|>tool\n3{END}\n<|im_start|>assistant\nIt is 3.{END}"
    )
