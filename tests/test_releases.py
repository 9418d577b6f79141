"""What users wrote or stored with an earlier release. Add to these, and never change or regenerate them."""

import inspect
import json
import shutil
import types
from pathlib import Path

import pytest
import torch
from runs_support import assert_replayed, assert_same_run, stored, train, weights
from safetensors.torch import load_file, save_file

import offbeat
from offbeat.cli.parsing import run_command
from offbeat.commands.export import export
from offbeat.commands.weights import Weights
from offbeat.config import ModelSettings, load_config, read_config
from offbeat.errors import InputError
from offbeat.models import load_tokenizer
from offbeat.runs.stored_config import write_config
from offbeat.sweeps.grid import load_sweep
from offbeat.sweeps.sweep import _check_same_config
from offbeat.trainer import launch

PRESETS = """reinforce grpo rec-oneside-is rec-oneside-nois rec-twoside-is rec-twoside-nois rec-ring-is rec-ring-nois
    red-weight red-drop opmd asymre rloo reinforce++ dr-grpo dapo gspo cispo mel trl-async distill gigpo"""
RECIPES = (
    "quickstart rec-gsm8k rec-math rec-tools mel-4b mel-8b mel-14b lookup lookup-bare guess shapes arithmetic"
)
FLAGS = {
    "doctor": "--json",
    **dict.fromkeys(["demo", "train", "resume", "sweep"], ""),
    **dict.fromkeys(["check"], "--json"),
    "eval": "--json --step",
    "export": "--dtype --step",
    "serve": "--host --port --step",
    "grade": "--reward --step --eval",
    "show": "--step --eval --wrong --search --json",
    "sample": "-o --output",
    "report": "-o --output --rows --columns --colours --colors --log --smooth --target",
}


@pytest.fixture
def v1(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "stored" / "v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_a_run_of_format_version_1_resumes_and_reports(v1):
    run = offbeat.Run("run")
    before = run.metrics
    queued = json.loads((run.path / "checkpoints/step-000002/queue/000002.jsonl").read_text())
    first_weights = {name: tensor.clone() for name, tensor in weights(run).items()}
    offbeat.resume(run)
    assert run.status == "finished" and run.metrics[:2] == before and len(run.metrics) == 4
    assert next(run.rollouts(2))["token_ids"] == queued["groups"][0]["completions"][0]["sample"]["token_ids"]
    assert all(
        torch.allclose(tensor, first_weights[name], atol=0.01) for name, tensor in weights(run).items()
    )
    assert next(run.rollouts(0))["prompt"] in (run.path / "report.html").read_text()


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_sharded_checkpoint_resumes_as_its_unsharded_twin_does(v1, version):
    shutil.copytree("run", "sharded", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.copytree(Path(__file__).parent / "stored" / version, "sharded", dirs_exist_ok=True)
    run = offbeat.resume("sharded")
    assert (run.status, len(run.metrics)) == ("finished", 4)
    assert run.metrics[:2] == offbeat.Run("run").metrics  # it did not start again
    assert_same_run(run, offbeat.resume("run"))


def from_checkpoint(run, step):
    stored = Weights(step, checkpoint=run.path / f"checkpoints/step-{step:06d}")
    return stored.load(run.config, load_tokenizer(ModelSettings.of(run.config)))


def last_logits(model):
    config = load_config({"model": str(model), "device": "cpu", "dtype": "float32"})
    module = Weights().load(config, load_tokenizer(ModelSettings.of(config))).module
    return module(input_ids=torch.tensor([[1, 5, 9, 20, 30, 7]])).logits[0, -1]


@pytest.fixture
def v1_models(v1):
    """Runs stopped after one step of two. finished/ and logits/ hold what their release made of each."""
    shutil.copytree(Path(__file__).parent / "stored/v1-models", ".", dirs_exist_ok=True)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "name",
    [
        *("gemma3-full", "gemma3-lora"),  # with the tower among the trained weights
        *("qwen3_5-full", "qwen3_5-lora", "llama4-head"),  # trained in the text-only class
        *("gpt_oss-lora", "qwen3_moe-down"),  # with adapters on none of the fused experts, or on one stack
    ],
)
def test_wrappers_and_experts_of_format_version_1_go_on_as_their_release_did(v1_models, name):
    expected, run = load_file(f"logits/{name}.safetensors"), offbeat.Run(name)
    export(run, Path("exported"))
    launch.resume(name)
    found = [last_logits(model) for model in ("exported", f"finished/{name}", run.path / "model")]
    wanted = [expected[key] for key in ("stopped", "finished", "finished")]
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)  # a step moves them by 0.2 or more
    # The checkpoint that this version has just written must open too.
    assert from_checkpoint(run, 2).trained == from_checkpoint(run, 1).trained


def test_a_model_saved_as_mllamas_text_part_opens(v1_models):
    expected = load_file("logits/mllama-full.safetensors")["finished"]
    torch.testing.assert_close(last_logits("finished/mllama-full"), expected, atol=1e-3, rtol=0)


def test_a_tower_weight_that_was_trained_is_never_dropped(v1_models):
    run, file = offbeat.Run("gemma3-full"), "gemma3-full/checkpoints/step-000001/optimiser.safetensors"
    moments = {name: tensor.clone() for name, tensor in load_file(file).items()}
    moments["model.vision_tower.post_layernorm.weight/exp_avg_sq"][0] = 1e-9
    save_file(moments, file)
    with pytest.raises(InputError, match=r"differ in model\.vision_tower\.post_layernorm\.weight"):
        from_checkpoint(run, 1)


@pytest.fixture
def v4(v1):
    """A QLoRA run with 8-bit moments, finished after one step, and the logits of its adapter."""
    pytest.importorskip("bitsandbytes")
    shutil.copytree(Path(__file__).parent / "stored/v4", ".", dirs_exist_ok=True)


def test_8_bit_moments_of_format_version_4_resume(v4):
    launch.resume("qlora", {"steps": 2})
    folder = Path("qlora/checkpoints/step-000002")
    assert json.loads((folder / "checkpoint.json").read_text())["format_version"] == 6
    assert {float(t) for name, t in stored(folder, "optimiser").items() if name.endswith("/step")} == {2}
    expected = load_file("logits.safetensors")["extended"]
    torch.testing.assert_close(last_logits("qlora/model"), expected, atol=1e-3, rtol=0)
    assert json.loads(Path("qlora/model/base_bits.json").read_text())["format_version"] == 1


def test_an_adapter_keeps_its_quantised_base_and_a_later_record_is_refused(v4):
    expected = load_file("logits.safetensors")["finished"]
    torch.testing.assert_close(last_logits("qlora/model"), expected, atol=1e-3, rtol=0)
    Path("qlora/model/base_bits.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="has format_version 99, which needs a newer offbeat"):
        last_logits("qlora/model")


def test_a_checkpoint_of_a_later_version_is_refused_and_left_in_place(v1):
    manifest = Path("run/checkpoints/step-000002/checkpoint.json")
    manifest.write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="step-000002 has format_version 99, which needs a newer offbeat"):
        offbeat.resume("run")
    assert manifest.is_file() and len(offbeat.Run("run").metrics) == 2


def test_rollouts_of_format_version_1_are_trained_on(v1):
    def drawn(run):
        return sorted((row["token_ids"], row["logprobs"], row["reward"]) for row in run.rollouts(0))

    data = {"rollouts": "run/rollouts/000000.jsonl"}
    run = train({"model": "model", "data": data, "rollout": {"prompts": 2}, "steps": 1, "output": "again"})
    assert drawn(run) == drawn(offbeat.Run("run"))


def test_episodes_of_format_version_2_resume_and_are_trained_on(v1):
    shutil.copytree(Path(__file__).parent / "stored/v2/episodes", ".", dirs_exist_ok=True)
    queued = json.loads(Path("game/checkpoints/step-000001/queue/000001.jsonl").read_text())
    first = queued["groups"][0]["completions"][0]
    run = offbeat.resume("game")
    row = next(run.rollouts(1))
    assert (row["loss_mask"], row["messages"]) == (
        first["sample"]["loss_mask"],
        first["transcript"]["messages"],
    )
    data = {"rollouts": "game/rollouts/000000.jsonl"}
    again = train({"model": "model", "data": data, "rollout": {"prompts": 1}, "steps": 1, "output": "again"})
    assert_replayed(again, run)
    assert again.metrics[0]["turns"] == 2


def test_an_order_and_likeliest_tokens_of_format_version_5_resume_and_are_trained_on(v1):
    shutil.copytree(Path(__file__).parent / "stored/v5", ".", dirs_exist_ok=True)
    queued = json.loads(Path("adapting/checkpoints/step-000004/queue/000004.jsonl").read_text())
    run = offbeat.resume("adapting")
    assert next(run.rollouts(4))["token_ids"] == queued["groups"][0]["completions"][0]["sample"]["token_ids"]
    unbroken = train(run.config, output="unbroken")  # its last step is sampled in the order that was stored
    for key in ("sync_interval", "prompts_skipped"):
        assert [row[key] for row in run.metrics] == [row[key] for row in unbroken.metrics]
    assert [row["prompt"] for row in run.rollouts(7)] == [row["prompt"] for row in unbroken.rollouts(7)]
    data = {"rollouts": "adapting/rollouts/000000.jsonl"}
    settings = {
        "model": "model",
        "data": data,
        "algorithm": "trl-async",
        "rollout": {"prompts": 3},
        "steps": 1,
    }
    again = train(settings, **{"algorithm.score_centering": 2}, output="again")
    assert sorted(row["likeliest"] for row in again.rollouts(0)) == sorted(
        row["likeliest"] for row in run.rollouts(0)
    )


def test_a_run_of_format_version_6_resumes_with_its_waiting_batch_and_is_trained_on(v1):
    for folder in ("v2/episodes", "v6"):
        shutil.copytree(Path(__file__).parent / "stored" / folder, ".", dirs_exist_ok=True)
    queued = json.loads(Path("studying/checkpoints/step-000003/queue/000003.jsonl").read_text())
    run = launch.resume("studying")
    waiting = [line for group in queued["groups"] for line in group["rollouts"]]
    for line, logged in zip(waiting, run.rollouts(3), strict=True):
        assert all(logged[key] == cell for key, cell in line.items() if key != "rewards")
    assert [row["lesson"] for row in run.lessons(3)] == [one["text"] for one in queued["extras"]["lessons"]]
    state = json.loads(Path("studying/checkpoints/step-000006/state.json").read_text())
    assert run.status == "finished" and state["streaks"]["2"] >= 1
    data = {"rollouts": "studying/rollouts/000000.jsonl"}
    again = train({"model": "model", "data": data, "rollout": {"prompts": 2}, "steps": 1, "output": "again"})
    for key in ("token_ids", "candidates", "turn_rewards", "row"):
        assert [line[key] for line in again.rollouts(0)] == [line[key] for line in run.rollouts(0)]


def test_every_key_of_format_version_1_keeps_its_default(v1):
    """But for two, which change only a GPU's speed: they are now on wherever they pass the start-up check."""
    now = load_config({"lora": {}, "mel": {}, "cluster": {}, "optim.lr": 1e-6, "rollout.max_tokens": 512})
    assert load_config("defaults.yaml", {"speed.cuda_graphs": True, "speed.varlen_attention": True}) == now
    stored = load_config("defaults.yaml").speed
    assert not stored.cuda_graphs and not stored.varlen_attention


def test_a_sweep_of_format_version_1_finds_its_folders_again(v1):
    settings = ["grpo_slow", "grpo_lr-0.001", "wide_slow", "wide_lr-0.001"]
    folders = [str(job.folder) for job in load_sweep("sweep.yaml").jobs]
    assert folders == [f"sweep/{setting}_seed{seed}" for seed in (0, 1) for setting in settings]


def test_a_sweep_takes_up_a_run_that_stored_the_gpus_fast_paths_as_off(v1):
    write_config(offbeat.Run("run").config, Path("run"))  # with whole paths, as a sweep stores them
    now = load_config(offbeat.Run("run").config, {"speed.cuda_graphs": True, "speed.varlen_attention": True})
    _check_same_config(types.SimpleNamespace(folder=Path("run"), config=now))
    with pytest.raises(InputError, match="other settings: seed"):
        _check_same_config(types.SimpleNamespace(folder=Path("run"), config=load_config(now, {"seed": 99})))


def test_teachers_logs_and_turns_keep_their_keys():
    config = offbeat.Config(data={"min_reward": 1}, algorithm={"name": "gigpo", "discount": 0.5})
    assert (config.data.min_reward, config.algorithm.discount) == (1, 0.5)
    keys = {"model": "big", "weight": 0.5, "base_url": "http://127.0.0.1:8000/v1", "key_env": "KEY"}
    assert vars(offbeat.Config(teacher=keys).teacher) == keys
    assert load_config({"teacher": "big"}, {"teacher.weight": 2}).teacher.model == "big"


def test_presets_and_recipes_keep_their_names():
    for name in PRESETS.split():
        assert offbeat.Config(algorithm=name).algorithm.name == name
    for name in RECIPES.split():
        assert read_config(name)["model"]


def test_schedules_keep_their_keys():
    for key in ("sync_interval", "sync_offset", "max_staleness", "reuse"):
        assert getattr(offbeat.Config(schedule={key: 3}).schedule, key) == 3


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command([command, "--help"])
    assert set(FLAGS[command].split()) <= set(capsys.readouterr().out.replace(",", " ").split())


def test_python_keeps_its_names():
    first_arguments = {
        "train": "config",
        "resume": "run",
        "evaluate": "model_or_run",
        "generate": "model_or_run",
        "Run": "path",
    }
    for name, argument in first_arguments.items():
        assert next(iter(inspect.signature(getattr(offbeat, name)).parameters)) == argument
    assert {"status", "config", "metrics", "evals", "rollouts", "lessons"} <= set(dir(offbeat.Run))
    with pytest.raises(ValueError, match="steps"):
        offbeat.Config(steps=-1)
