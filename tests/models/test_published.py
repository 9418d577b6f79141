"""A model is trained in the form in which it was published, and handed back in that form."""

import json

import peft
import pytest
import tiny
import tiny_vision
import torch
import transformers
from runs_support import train
from safetensors.torch import load_file, save_file

from offbeat.cli.parsing import run_command
from offbeat.commands.export import export
from offbeat.config import ModelSettings, load_config
from offbeat.models import load_model, load_tokenizer
from offbeat.models.precision import dither

IDS = torch.tensor([[4, 9, 5, 20, 7, 30, 8, 11]])
TOWER = ("visual", "vision", "projector", "connector")
SHORT = {"steps": 2, "rollout.max_tokens": 4}


def logits(model):
    return model(input_ids=IDS).logits.detach().float()


def trained_logits(run):
    """Those of the run's last checkpoint, which no saved model folder has a part in."""
    config = load_config(run.config, {"dtype": "float32"})
    model = load_model(ModelSettings.of(config), tiny.tokenizer())
    model.load_weights(load_file(max(run.path.glob("checkpoints/step-*")) / "weights.safetensors").items())
    return logits(model.module)


@pytest.mark.parametrize(
    ("kind", "dtype", "lora"),
    [
        *((kind, "float32", None) for kind in ("qwen3_5", "mistral3", "idefics3")),
        *((kind, "bfloat16", None) for kind in ("gemma3", "qwen2_5_vl")),
        *((kind, "float32", {"rank": 2}) for kind in ("qwen3_5", "gemma3", "llama4")),
    ],
)
def test_a_vision_model_trains_on_text_and_comes_back_whole(kind, dtype, lora, settings, tmp_path):
    source, exported = tmp_path / "source", tmp_path / "exported"
    run = train(settings | SHORT, model=tiny_vision.save(source, kind), dtype=dtype, lora=lora)
    assert max(step["sampler_gap"] for step in run.metrics) < (1e-4 if dtype == "float32" else 0.05)
    export(run, exported)
    opens, expected = type(tiny_vision.model(kind)), trained_logits(run)
    assert (expected - logits(opens.from_pretrained(source))).abs().max() > 1e-3
    before = load_file(source / "model.safetensors")
    for folder in [exported] if lora else [exported, run.path / "model"]:
        torch.testing.assert_close(logits(opens.from_pretrained(folder)), expected, atol=1e-4, rtol=0)
        assert json.loads((folder / "config.json").read_text())["architectures"] == [opens.__name__]
        after = load_file(folder / "model.safetensors")
        assert after.keys() == before.keys()
        tower = [name for name in before if any(word in name for word in TOWER)]
        assert tower and all(torch.equal(before[name], after[name]) for name in tower)
        for file in ("preprocessor_config.json", "generation_config.json"):
            assert (folder / file).read_bytes() == (source / file).read_bytes()
    if lora:
        adapter = load_file(run.path / "model" / "adapter_model.safetensors")
        assert not [name for name in adapter if any(word in name for word in TOWER)]
        assert any("experts" in name for name in adapter) == (kind == "llama4")
        adapted = peft.PeftModel.from_pretrained(opens.from_pretrained(source), run.path / "model")
        torch.testing.assert_close(logits(adapted), expected, atol=1e-4, rtol=0)


def test_weights_that_transformers_skips_are_handed_back(tmp_path):
    source = tiny_vision.save(tmp_path / "source", "qwen3_5")
    file, extra = tmp_path / "source" / "model.safetensors", {"mtp.fc.weight": torch.randn(4, 4)}
    save_file(load_file(file) | extra, file, {"format": "pt"})
    load_model(tiny.model_settings(model=source), tiny.tokenizer()).save(tmp_path / "saved", {})
    assert torch.equal(load_file(tmp_path / "saved" / "model.safetensors")["mtp.fc.weight"], *extra.values())


def test_export_in_bf16_holds_the_dithered_weights(settings, tmp_path):
    run = train(settings | SHORT, model=tiny_vision.save(tmp_path / "source", "gemma3"))
    run_command(["export", str(run.path), str(tmp_path / "half"), "--dtype", "bfloat16"])
    whole, half = (
        transformers.AutoModelForImageTextToText.from_pretrained(folder)
        for folder in (run.path / "model", tmp_path / "half")
    )
    assert half.config.dtype == half.config.text_config.dtype == torch.bfloat16
    for name, weight in whole.named_parameters():
        assert torch.equal(half.get_parameter(name), dither(weight, name))
    assert not torch.equal(half.lm_head.weight, whole.lm_head.weight.bfloat16())


def test_a_template_in_chat_template_json_is_used_and_kept(tmp_path):
    source = tiny_vision.save(tmp_path / "source", "idefics3")
    only_parts = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}:{% endfor %}"
    (tmp_path / "source" / "chat_template.json").write_text(json.dumps({"chat_template": only_parts}))
    tokenizer = load_tokenizer(settings := tiny.model_settings(model=source))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi:"
    load_model(settings, tokenizer).save(tmp_path / "saved", {})
    assert json.loads((tmp_path / "saved" / "chat_template.json").read_text())["chat_template"] == only_parts
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == only_parts
