"""Whole runs on a tiny model."""

import gc
import itertools
import json
import statistics
from pathlib import Path

import datasets
import peft
import pytest
import tiny
import torch
import transformers
import yaml
from runs_support import assert_same_run, train, weights
from safetensors.torch import load_file

import offbeat
from offbeat.commands.export import export
from offbeat.commands.sample import sample
from offbeat.config import load_config
from offbeat.config.presets import PRESETS
from offbeat.errors import InputError, RunError
from offbeat.methods.order import problems_for
from offbeat.models import load_model
from offbeat.models.precision import dither
from offbeat.policy import starting
from offbeat.records import Batch
from offbeat.samples import Sample, TrainSample
from offbeat.trainer.progress import Progress


@pytest.fixture
def live(monkeypatch):
    """The models that runs load."""
    models = []
    monkeypatch.setattr(
        starting, "load_model", lambda *given: models.append(load_model(*given)) or models[-1]
    )
    return models


@pytest.mark.parametrize(
    ("schedule", "versions"),
    [
        ({}, [0, 1, 2, 3, 4, 5, 6]),
        ({"sync_interval": 3}, [0, 0, 0, 3, 3, 3, 6]),
        ({"sync_offset": 2}, [0, 0, 0, 1, 2, 3, 4]),
        ({"sync_interval": 2, "sync_offset": 1}, [0, 0, 0, 2, 2, 4, 4]),
        ({"offline": True}, [0] * 7),
    ],
)
def test_rollouts_come_from_the_version_that_they_record(settings, schedule, versions):
    run = train(settings, schedule=schedule, steps=7, checkpoint={"every": 1, "keep": 9}, optim={"lr": 1e-2})
    assert [{row["version"] for row in run.rollouts(step)} for step in range(7)] == [{v} for v in versions]
    assert [row["staleness"] for row in run.metrics] == [step - v for step, v in enumerate(versions)]
    for step, version in enumerate(versions):
        model, row = tiny.model(), next(run.rollouts(step))
        if version:
            model.load_state_dict(load_file(run.path / f"checkpoints/step-{version:06d}/weights.safetensors"))
        expected = tiny.reference_logprobs(model, row["prompt_ids"], row["token_ids"]).tolist()
        assert row["logprobs"] == pytest.approx(expected, abs=1e-4)


def test_every_epoch_is_a_fresh_shuffle():
    stream = [index for step in range(10) for index in problems_for(step, 3, 10, seed=0)]
    epochs = [stream[start : start + 10] for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_every_preset_learns_and_no_two_take_the_same_steps(settings, tmp_path):
    """Stale batches and answers of two lengths bring out every mask, weight and normaliser."""
    settings |= {"steps": 10, "schedule": {"sync_interval": 2}, "optim": {"lr": 1e-2}, "log": {"kl_share": 0}}
    settings["rollout"] = {"prompts": 6, "group_size": 4, "max_tokens": 2, "stop": list("aeiou13579")}
    gains, norms = {}, {}
    for name in [name for name in PRESETS if name not in ("sft", "distill")]:
        mel = {"max_tokens": 4} if name == "mel" else None
        rows = train(settings, algorithm=name, mel=mel, output=tmp_path / name).metrics
        first, last = (statistics.fmean(row["reward"] for row in part) for part in (rows[:2], rows[-2:]))
        gains[name], norms[name] = last - first, [row["grad_norm"] for row in rows]
    assert not {name: gain for name, gain in gains.items() if gain < 0.2}
    pairs = itertools.combinations(norms, 2)
    assert not [(one, other) for one, other in pairs if norms[one] == pytest.approx(norms[other], rel=1e-3)]


def test_the_run_folder(settings):
    run = offbeat.train(settings, data={"holdout": 0.2}, eval={"every": 2})
    names = {
        "config.yaml",
        "run.json",
        "metrics.jsonl",
        "evals.jsonl",
        "rollouts",
        "answers",
        "checkpoints",
        "best",
        "model",
        "report.html",
    }
    assert {path.name for path in run.path.iterdir()} - {".lock"} == names
    assert (run.status, [row["version"] for row in run.evals]) == ("finished", [0, 2, 3])
    rows, first = list(run.rollouts(0)), run.metrics[0]
    assert (
        first["reward"]
        == first["reward/starts_low"]
        == pytest.approx(statistics.fmean(r["reward"] for r in rows))
    )
    assert first["response_length"] == pytest.approx(statistics.fmean(len(r["token_ids"]) for r in rows))
    again = offbeat.train(run.path / "config.yaml", output=run.path.with_name("again"))
    assert_same_run(run, again)
    with pytest.raises(InputError, match="already holds a run"):
        offbeat.train(run.path / "config.yaml")


def test_each_step_divides_by_its_own_tokens(settings):
    run = train(
        settings,
        algorithm="reinforce",
        schedule={"sync_interval": 2},
        optim={"lr": 0},
        rollout={"max_tokens": 30},
    )
    for step, metrics in enumerate(run.metrics):
        rows = list(run.rollouts(step))
        means = {g: statistics.fmean(r["reward"] for r in rows if r["group"] == g) for g in range(3)}
        total = sum(-(r["reward"] - means[r["group"]]) * sum(r["logprobs"]) for r in rows)
        assert metrics["loss"] == pytest.approx(total / sum(len(r["token_ids"]) for r in rows), abs=1e-5)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_dropout_is_off(settings, tmp_path, path):
    first = train(settings, model=tiny.save(tmp_path / "gpt2", "gpt2"), speed={"path": path}).metrics[0]
    assert first["kl"] < 1e-5 and first["sampler_gap"] < 1e-5


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_no_cache_or_packed_weight_outlives_the_weights(settings, tmp_path, lora):
    model = tiny.save(
        tmp_path / "wide",
        hidden_size=256,
        intermediate_size=256,
        num_key_value_heads=4,
        initializer_range=0.02,
    )
    run = train(settings, model=model, lora=lora, optim={"lr": 1e-2}, steps=5, rollout={"temperature": 0.5})
    assert [row["sampler_gap"] < 1e-4 for row in run.metrics] == [True] * 5
    assert run.metrics[-1]["kl"] > 1e-3


def test_ids_are_never_decoded_and_encoded_again(settings):
    rows = list((run := train(settings, rollout={"max_tokens": 30}, log={"kl_share": 1})).rollouts())
    assert any(
        tiny.tokenizer().encode(row["completion"]) != row["token_ids"] for row in rows if row["truncated"]
    )
    assert max(row["sampler_gap"] for row in run.metrics) < 1e-5


def test_when_nothing_ends(settings, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("offbeat.models.architectures.end_tokens", lambda *_: frozenset())
    run = train(settings, rollout={"max_tokens": 2})
    assert all(row["truncated_fraction"] == 1 and row["loss"] is not None for row in run.metrics)
    assert sum("rollout.max_tokens" in record.message for record in caplog.records) == 1


def test_a_group_of_one_is_refused(settings):
    with pytest.raises(InputError, match="every advantage 0"):
        train(settings, rollout={"group_size": 1})
    assert not Path(settings["output"]).exists()


def test_bf16_does_not_swallow_the_update_even_across_a_resume(settings, tmp_path, monkeypatch):
    model = tiny.model()
    model.model.norm.weight.data.fill_(0.02)
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")

    def constant_gradient(optimiser):
        for parameter in optimiser.parameters.values():
            parameter.grad.fill_(1.0)
        return torch.tensor(0.5)

    monkeypatch.setattr("offbeat.learner.optimiser.Optimiser.gradient_norm", constant_gradient)
    run = train(settings, model=tmp_path / "model", dtype="bfloat16", optim={"lr": 1e-6}, steps=5)
    moved = 0.02 - weights(offbeat.resume(run, steps=10))["model.norm.weight"]
    assert moved.tolist() == pytest.approx([1e-5] * 32, rel=1e-2)


def test_lora_leaves_a_bf16_base_untouched(settings, live):
    small = {"prompts": 1, "max_tokens": 1}
    train(settings, lora={"rank": 2}, dtype="bfloat16", steps=100, rollout=small, log={"kl_share": 0})
    found = {name.replace(".base_layer", ""): tensor for name, tensor in live[0].module.state_dict().items()}
    assert all(
        torch.equal(found[name].float(), dither(tensor, name).float())
        for name, tensor in tiny.model().state_dict().items()
    )
    assert any(tensor.any() for name, tensor in found.items() if "lora_B" in name)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_saved_and_exported_tied_models_give_the_live_logits(settings, tmp_path, live, lora):
    run = train(
        settings,
        model=tiny.save(tmp_path / "tied", "qwen2"),
        lora=lora,
        speed={"path": "plain"},
        optim={"lr": 1e-2},
    )
    export(run, tmp_path / "export")
    unfinished = json.loads((run.path / "run.json").read_text()) | {"status": "running"}
    (run.path / "run.json").write_text(json.dumps(unfinished))
    export(run, tmp_path / "from-checkpoint")
    ids = torch.tensor([[4, 5, 6]])
    expected = live[0].module(ids).logits
    assert not torch.allclose(expected, tiny.model("qwen2")(ids).logits, atol=1e-2)
    for folder in (run.path / "model", tmp_path / "export", tmp_path / "from-checkpoint"):
        torch.testing.assert_close(
            transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits, expected, atol=1e-4, rtol=0
        )
    assert not (tmp_path / "export" / "adapter_config.json").exists()
    if lora:
        torch.testing.assert_close(
            peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "model")(ids).logits, expected
        )


def test_dapo_replaces_groups_without_signal(settings):
    sizes = {"rollout": {"group_size": 2, "prompts": 8}, "steps": 1}
    plain = train(settings, algorithm="grpo", **sizes)
    refilled = train(
        settings, algorithm={"name": "dapo", "refill_tries": 30}, output=plain.path.with_name("dapo"), **sizes
    )

    def mixed(run):
        return [len({row["reward"] for row in run.rollouts() if row["group"] == g}) > 1 for g in range(8)]

    assert all(mixed(refilled)) and not all(mixed(plain))
    assert refilled.metrics[0]["signal_fraction"] < 1  # before any dropping


def test_evaluating_does_not_disturb_training(settings):
    quiet = train(settings)
    watched = train(
        settings,
        data={"eval": settings["data"]["train"]},
        eval={"every": 1, "samples": 4},
        output=quiet.path.with_name("b"),
    )
    assert_same_run(quiet, watched, evals=False)
    found = offbeat.evaluate(watched)
    assert found == {key: value for key, value in watched.evals[-1].items() if key != "version"}


def test_rows_and_a_reward_from_python(settings):
    def short_and_right(completions, answer, **columns):
        return [float(a in c) - len(c) / 1000 for c, a in zip(completions, answer, strict=True)]

    rows = datasets.Dataset.from_list([{"prompt": f"say {i}", "answer": str(i)} for i in range(5)])
    run = offbeat.train(settings, data={"train": rows}, reward=short_and_right, algorithm="red-weight")
    assert "eval/eval/reward" in offbeat.evaluate(run, data={"eval": rows})
    assert len(offbeat.resume(run, steps=4).metrics) == 4
    moved = run.path.rename(run.path.with_name("moved"))
    with pytest.raises(InputError, match="reward="):
        offbeat.resume(moved, steps=5)
    assert len(offbeat.resume(moved, reward=short_and_right, steps=5).metrics) == 5


def test_a_researchers_file_is_copied_into_the_run(settings, pytestconfig):
    example = pytestconfig.rootpath / "examples" / "band.py"
    algorithm = {"name": "reinforce", "mask": f"{example}:band", "options": {"width": 0.01}}
    run = train(settings, algorithm=algorithm, schedule={"offline": True})
    assert (run.path / "method" / "band.py").read_text() == example.read_text()
    assert run.metrics[0]["clip_fraction"] == 0 < run.metrics[2]["clip_fraction"]


def test_training_on_our_rollout_file_is_the_offline_run(settings, tmp_path):
    sample(load_config(settings), tmp_path / "rollouts.jsonl")
    offline = train(settings, schedule={"offline": True}, algorithm="grpo")
    from_file = train(
        settings,
        data={"train": None, "rollouts": tmp_path / "rollouts.jsonl"},
        algorithm="grpo",
        output=tmp_path / "b",
    )
    torch.testing.assert_close(weights(from_file), weights(offline), atol=0, rtol=0)


def test_a_foreign_rollout_file_takes_old_logprobs_from_the_starting_model(settings, tmp_path, caplog):
    rows = [
        {"prompt": "say", "completion": text, "reward": reward} for text, reward in (("yes", 1), ("no", 0))
    ]
    (tmp_path / "foreign.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = train(
        settings,
        data={"train": None, "rollouts": tmp_path / "foreign.jsonl"},
        algorithm="grpo",
        optim={"lr": 1e-2},
    )
    assert "taken from the starting model" in caplog.text
    assert run.metrics[0]["clip_fraction"] == 0 < run.metrics[2]["clip_fraction"]
    assert next(run.rollouts())["token_ids"] == [*tiny.tokenizer().encode("yes"), tiny.END]


def test_ids_from_another_tokenizer_are_refused(settings, tmp_path):
    row = {"prompt": "say", "completion": "yes", "reward": 1, "prompt_ids": [4], "token_ids": [5, 6]}
    (tmp_path / "foreign.jsonl").write_text(json.dumps(row) + "\n")
    with pytest.raises(InputError, match=r"foreign\.jsonl line 1.*another tokenizer"):
        train(settings, data={"train": None, "rollouts": tmp_path / "foreign.jsonl"})


def test_repeated_numerical_faults_stop_the_run_with_clean_weights(settings):
    def huge(rewards):
        return rewards * 0 + 1e300

    with pytest.raises(RunError, match="not finite 3 steps in a row"):
        train(settings, algorithm={"advantage": huge}, steps=9)
    run = offbeat.Run(settings["output"])
    assert (run.status, [row["skipped"] for row in run.metrics]) == ("failed", [1, 1, 1])
    torch.testing.assert_close(weights(run), tiny.model().state_dict(), atol=0, rtol=0)


def test_no_key_is_written_to_the_run_folder(settings, tmp_path, monkeypatch):
    secret = "hf_" + "s3cret" * 6
    for name in ("HF_TOKEN", "WANDB_API_KEY"):
        monkeypatch.setenv(name, secret)
    with (tmp_path / "reward.py").open("a") as file:
        file.write(f"KEY = {secret!r}\n")
    files = [path for path in offbeat.train(settings).path.rglob("*") if path.is_file()]
    assert len(files) > 10 and not any(secret.encode() in path.read_bytes() for path in files)
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["trust_remote_code"] is False


def test_nothing_piles_up_from_step_to_step(settings):
    """Resident memory is measured in benchmarks/long_run.py. Here: no tensor or record outlives its step."""
    alive = {}

    class Counter(Progress):
        def on_step(self, metrics):
            if metrics["step"] in (50, 299):
                gc.collect()
                kinds = (torch.Tensor, Batch, Sample, TrainSample)
                alive[metrics["step"]] = sum(type(thing) in kinds for thing in gc.get_objects())

    train(
        settings,
        Counter(),
        steps=300,
        rollout={"prompts": 1, "max_tokens": 1},
        schedule={"sync_interval": 5},
        checkpoint={"every": 100},
    )
    assert 0 < alive[299] <= 1.05 * alive[50]


def test_a_models_contradictory_sampling_defaults_change_nothing(settings, tmp_path):
    model = Path(tiny.save(tmp_path / "model"))
    defaults = {"eos_token_id": tiny.END, "top_k": 1, "temperature": 0.1, "repetition_penalty": 3.0}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    assert_same_run(train(settings, model=model, output=tmp_path / "b"), train(settings))
