"""What a run hands back is in the published type, and is what the run scored."""

import json
import shutil

import pytest
import tiny
import tiny_pictures
import torch
import transformers
from runs_support import assert_same_run, train
from safetensors.torch import load_file, save_file

import offbeat
from offbeat.cli.parsing import run_command
from offbeat.data import encode_prompt
from offbeat.errors import InputError
from offbeat.models import load_model
from offbeat.models.precision import cast
from offbeat.models.saving import published_dtype
from offbeat.records import Problem
from offbeat.trainer import launch


def publish(folder, dtype):
    tiny.model().to(dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def export(run, folder, *flags):
    run_command(["export", str(run.path), str(folder), *flags])
    return folder


def assert_holds(folder, exact, dtype):
    assert getattr(torch, json.loads((folder / "config.json").read_text())["dtype"]) == dtype
    expected = {name: cast(weight, name, dtype) for name, weight in exact.items()}
    torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, atol=0, rtol=0)


def answers(file):
    return [json.loads(line)["completion"] for line in file.read_text().splitlines()]


def peaks_after_one_step(completions, trainer_state, **columns):
    if len(completions) == 2:  # the eval set
        return [float(trainer_state.global_step == 1)] * 2
    return [float(text < "h") for text in completions]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cast_keeps_an_update_that_is_smaller_than_the_spacing(dtype):
    start = (
        (0.02 + 0.002 * torch.randn(200_000, generator=torch.Generator().manual_seed(0))).to(dtype).float()
    )
    assert torch.equal(cast(start, "w", dtype).float(), start)
    for sign in (1, -1):
        moved = cast(sign * start + 1e-6, "w", dtype).double() - sign * start
        assert moved.mean().item() == pytest.approx(1e-6, rel=0.1)
    assert torch.equal((start + 1e-6).to(dtype).float(), start)


@pytest.mark.parametrize(
    ("published", "computed"), [(torch.bfloat16, "bfloat16"), (torch.float16, "float32")]
)
def test_a_run_ships_the_published_type_and_keeps_fp32(settings, tmp_path, published, computed):
    settings |= {"model": publish(tmp_path / "source", published), "dtype": computed}
    settings |= {"reward": peaks_after_one_step, "eval": {"every": 1}}
    settings["data"]["holdout"] = 0.2
    plain = train(settings, output=tmp_path / "plain", checkpoint={"every": 1, "keep": 3, "best": False})
    first, last = (load_file(plain.path / f"checkpoints/step-00000{n}/weights.safetensors") for n in (1, 3))
    run = launch.resume(train(settings, steps=2).path, {"steps": 3, "reward": peaks_after_one_step})
    assert_same_run(run, plain)
    assert not (plain.path / "best").exists()

    assert_holds(run.path / "model", last, published)
    assert_holds(run.path / "best", first, published)
    assert_holds(export(run, tmp_path / "a"), last, published)
    assert_holds(export(run, tmp_path / "b", "--dtype", "float32"), last, torch.float32)
    assert_holds(export(run, tmp_path / "c", "--dtype", "float32", "--step", "best"), first, torch.float32)
    offbeat.evaluate(run, step="best", reward=peaks_after_one_step, output=tmp_path / "eval")
    assert answers(tmp_path / "eval/holdout.jsonl") == answers(run.path / "answers/holdout/000001.jsonl")

    file = plain.path / "checkpoints/step-000002/weights.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    with pytest.raises(InputError, match="step-000002 is damaged"):
        export(plain, tmp_path / "damaged", "--step", "2")

    shutil.rmtree(tmp_path / "source")
    assert_holds(export(run, tmp_path / "alone", "--dtype", "float32"), last, torch.float32)
    with offbeat.load(run, step="best") as policy:
        torch.testing.assert_close(dict(policy.learner.tensors()["weights"]), first, atol=0, rtol=0)
    shutil.rmtree(run.path / "checkpoints")
    assert_holds(export(run, tmp_path / "d"), last, published)
    with pytest.raises(InputError, match="no good checkpoint holds its weights in fp32"):
        export(run, tmp_path / "e", "--dtype", "float32")


def test_a_merged_adapter_and_an_older_runs_fp32_model_take_the_type_of_their_source(settings, tmp_path):
    run = train(settings, model=publish(tmp_path / "source", torch.bfloat16), lora={"rank": 2}, steps=1)
    exact = export(run, tmp_path / "exact", "--dtype", "float32")
    assert_holds(export(run, tmp_path / "merged"), load_file(exact / "model.safetensors"), torch.bfloat16)
    assert published_dtype(str(exact)) == torch.float32
    shutil.rmtree(run.path / "model")
    assert published_dtype(str(exact.rename(run.path / "model"))) == torch.bfloat16


def test_the_files_give_the_type_that_the_config_lacks_and_wide_weights_stay_wide(tmp_path):
    source = publish(tmp_path / "source", torch.bfloat16)
    settings = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(settings | {"dtype": None}))
    weights = load_file(source / "model.safetensors") | {"lm_head.weight": tiny.model().lm_head.weight.data}
    save_file({name: weight.clone() for name, weight in weights.items()}, source / "model.safetensors")
    weights = load_file(source / "model.safetensors")
    load_model(tiny.model_settings(model=source), tiny.tokenizer()).save(tmp_path / "saved", {})
    torch.testing.assert_close(load_file(tmp_path / "saved/model.safetensors"), weights, atol=0, rtol=0)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "saved").dtype == torch.bfloat16


def test_step_0_of_a_qlora_run_is_the_quantised_model_that_it_began_with(settings, tmp_path):
    settings["data"]["holdout"] = 0.5
    run = train(settings, lora={"rank": 2, "base_bits": 4}, steps=1, checkpoint={"best": False})
    offbeat.evaluate(run, step=0, output=tmp_path / "own")
    offbeat.evaluate(run, model=settings["model"], output=tmp_path / "whole")
    own, whole = (answers(tmp_path / name / "holdout.jsonl") for name in ("own", "whole"))
    assert own == answers(run.path / "answers/holdout/000000.jsonl") != whole


def test_generate_shows_the_model_its_pictures(tmp_path):
    model = tiny_pictures.save(tmp_path / "model", "qwen2_5_vl")
    rows = [{"prompt": "what is it?", "image": tiny_pictures.picture(i), "answer": "1"} for i in range(3)]
    shared = {"dtype": "float32", "rollout": {"max_tokens": 8}}
    offbeat.evaluate(model, data={"eval": {"set": rows}}, output=tmp_path / "eval", **shared)
    in_parts = [{"type": "image", "image": rows[0]["image"]}, {"type": "text", "text": "what is it?"}]
    *seen, part, blind = offbeat.generate(
        model, [*rows, [{"role": "user", "content": in_parts}], "what is it?"], **shared
    )
    assert seen == answers(tmp_path / "eval/set.jsonl") and part == seen[0] != blind


def test_a_supervised_run_keeps_the_weights_with_the_lowest_held_out_loss(settings):
    rows = [{"prompt": f"say {i}", "completion": "ab" * (1 + i % 2)} for i in range(8)]
    data = {"train": rows[:6], "eval": {"held": rows[6:]}}
    run = train(settings, algorithm="sft", reward="math", data=data, steps=2)
    before, after = (row["eval/held/loss"] for row in run.evals)
    best = json.loads((run.path / "best/best.json").read_text())
    assert (best["key"], best["version"], best["value"]) == ("eval/held/loss", 2, after) and after < before
    tokenizer, logprobs = tiny.tokenizer(), []
    for row in rows[6:]:
        prompt = encode_prompt(Problem(row["prompt"]), tokenizer, run.config.data)
        answer = [*tokenizer.encode(row["completion"], add_special_tokens=False), tiny.END]
        logprobs.append(tiny.reference_logprobs(tiny.model(), prompt, answer))
    assert before == pytest.approx(-torch.cat(logprobs).mean().item(), rel=1e-4)
