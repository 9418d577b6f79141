"""What can be shown of the vLLM engine without vLLM. `make test-vllm` runs the real one."""

import importlib.util

import pytest
import tiny
import tiny_vision
import torch
from runs_support import train
from safetensors.torch import load_file

from offbeat.config import ModelSettings
from offbeat.errors import InputError, RunError
from offbeat.inference import vllm
from offbeat.inference.vllm_weights import checkpoint_layers
from offbeat.models import load_model
from offbeat.models.loading import skeleton


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_without_the_extra_the_message_names_it(settings):
    with pytest.raises(InputError, match=r"pip install 'offbeat\[vllm\]'"):
        train(settings, rollout={"engine": "vllm"})


@pytest.mark.parametrize("kind", ["qwen2", "mixtral", "mistral3"])
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_weights_go_out_as_the_checkpoint_holds_them(tmp_path, kind, lora):
    config = tiny.config(model=(tiny_vision if kind == "mistral3" else tiny).save(tmp_path, kind), lora=lora)
    layers = checkpoint_layers(
        skeleton(ModelSettings.of(config)),
        load_model(ModelSettings.of(config), tiny.tokenizer()).weights(merged=True),
    )
    sent = {name: weight for layer in layers for name, weight in layer.items()}
    torch.testing.assert_close(sent, load_file(tmp_path / "model.safetensors"), atol=0, rtol=0)


def test_a_weight_that_is_left_out_is_named():
    model = tiny.model()
    weights = [pair for pair in model.named_parameters() if "1.self_attn.k_proj" not in pair[0]]
    with pytest.raises(RunError, match=r"not given model.layers.1.self_attn.k_proj.weight\."):
        list(checkpoint_layers(model, weights))


def test_a_quantised_model_is_refused(tmp_path):
    config = tiny.config(model=tiny.save(tmp_path, quantization_config={"quant_method": "fp8"}))
    with pytest.raises(InputError, match="stored quantised"):
        vllm._options(ModelSettings.of(config), 1)


@pytest.mark.parametrize(("key", "value"), [("rollout.temperature", 2.5), ("eval.temperature", 0.001)])
def test_a_temperature_that_vllm_would_refuse_or_change_is_refused(key, value):
    with pytest.raises(InputError, match=f"{key} is {value}, but vLLM"):
        tiny.config(**{key: value, "rollout.engine": "vllm"})
