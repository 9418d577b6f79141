"""QLoRA and 8-bit AdamW, against plain weights and plain AdamW, and checkpoints that come quantised."""

import copy
import json

import pytest
import tiny
import torch
import transformers
from runs_support import assert_same_run, relative_error, train
from safetensors.torch import load_file, save_file

from offbeat.commands.check import check
from offbeat.commands.estimate import estimate_memory
from offbeat.commands.export import export
from offbeat.config import ModelSettings, Optim, load_config
from offbeat.errors import InputError
from offbeat.learner.optimiser import Optimiser
from offbeat.models import load_architecture, load_model, quantisation
from offbeat.trainer import launch

IDS = torch.tensor([[4, 9, 5, 20, 7, 30, 8, 11]])
CPU = torch.device("cpu")


@pytest.mark.parametrize(("kind", "bits", "error"), [("qwen2", 4, 0.1), ("gpt2", 4, 0.1), ("llama", 8, 0.01)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantised_layers_compute_as_plain_ones_with_the_same_values(kind, bits, error, dtype):
    packed = tiny.model(kind)
    quantisation.quantise(packed, bits, dtype, CPU)
    assert [name for name, weight in packed.named_parameters() if weight.ndim > 1 and ".0." in name] == []
    quantisation.dequantise(plain := copy.deepcopy(packed))
    own = {name: weight for name, weight in tiny.model(kind).state_dict().items() if weight.ndim > 1}
    assert 0 < relative_error({name: plain.state_dict()[name].float() for name in own}, own) < error
    results = []
    for model in (packed, plain):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            logits = model(IDS).logits.float()
        logits.log_softmax(-1)[..., 3].sum().backward()
        results.append({"logits": logits.detach(), "gradient": model.get_input_embeddings().weight.grad})
    assert relative_error(*results) < (1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(("bits", "dtype"), [(4, "float32"), (8, "bfloat16")])
def test_qlora_with_8_bit_adamw_samples_what_it_learns_resumes_and_exports(bits, dtype, settings, tmp_path):
    settings |= {"dtype": dtype, "lora": {"rank": 128, "base_bits": bits}, "steps": 4}
    settings["optim"] |= {"name": "adamw-8bit"}
    run = train(settings)
    assert run.config.optim.gradient_checkpointing is True
    assert json.loads((run.path / "run.json").read_text())["speed_path"] == "tuned"
    assert max(step["sampler_gap"] for step in run.metrics) < (1e-4 if dtype == "float32" else 0.03)
    halted = train(settings, steps=2, output=str(tmp_path / "halted"))
    assert_same_run(launch.resume(halted.path, {"steps": 4}), run)

    moments = load_file(run.path / "checkpoints/step-000004/optimiser.safetensors")
    assert {tensor.dtype for name, tensor in moments.items() if name.endswith("_codes")} == {torch.uint8}

    live = load_model(ModelSettings.of(load_config(run.config, {"dtype": "float32"})), tiny.tokenizer())
    live.load_weights(load_file(run.path / "checkpoints/step-000004/weights.safetensors").items())
    export(run, tmp_path / "exported")
    for other in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported"),
        load_model(tiny.model_settings(model=run.path), tiny.tokenizer()).module,
    ):
        torch.testing.assert_close(other(IDS).logits, live.module(IDS).logits, atol=1e-4, rtol=0)


def test_the_sampler_and_the_reference_model_share_the_quantised_base():
    model = tiny.wrapped(tiny.model(), lora={"base_bits": 4})
    ours, theirs = (quantisation.quantised_layers(one.module) for one in (model, model.frozen_copy()))
    assert len(ours) == 14 and all(a.codes is b.codes for a, b in zip(ours, theirs, strict=True))


def test_8_bit_adamw_follows_adamw_in_a_quarter_of_the_room():
    generator, moved, room = torch.Generator(), [], []
    for name in ("adamw", "adamw-8bit"):
        generator.manual_seed(0)
        weights = {"large": torch.ones(2**18 + 300), "small": torch.ones(10)}
        weights = {key: torch.nn.Parameter(value) for key, value in weights.items()}
        optimiser = Optimiser(weights, Optim(name=name, grad_clip=0, weight_decay=0.5))
        for step in range(6):
            for weight in weights.values():  # some steps have nothing to learn from
                weight.grad = torch.randn(weight.shape, generator=generator) * (step % 3 != 1)
            optimiser.step(1e-2, optimiser.gradient_norm())
        moved.append({key: weight.detach() - 1 for key, weight in weights.items()})
        room.append(sum(tensor.nbytes for tensor in optimiser.state.values()))
    assert 0 < relative_error(moved[1], moved[0]) < 0.05
    assert room[1] / room[0] == pytest.approx(0.254, abs=0.002)


def test_the_memory_estimate_counts_the_bytes_that_are_held(tmp_path):
    source = tiny.save(tmp_path, hidden_size=128, intermediate_size=256)
    small = {"lora": {"rank": 64, "base_bits": 4}, "optim.name": "adamw-8bit"}
    config = tiny.config(model=source, rollout={"max_tokens": 512}, **small)
    estimate, model = (
        estimate_memory(config, load_architecture(ModelSettings.of(config)), 10),
        load_model(ModelSettings.of(config), tiny.tokenizer()),
    )
    trained = {name: model.module.get_parameter(name) for name in model.trained}
    for part, held in (
        ("weights", model.module.state_dict()),
        ("optimiser", Optimiser(trained, config.optim).state),
    ):
        assert estimate[part] * 2**30 == pytest.approx(sum(t.nbytes for t in held.values()), rel=0.01)


@pytest.mark.parametrize(
    "changes",
    [
        {"lora.base_bits": 4, "rollout.engine": "vllm"},
        {"lora.base_bits": 8, "cluster.learners": 2},
        {"optim.name": "adamw-8bit", "cluster.learners": 2},
    ],
)
def test_what_cannot_go_together_is_refused(changes):
    with pytest.raises(InputError, match="cannot go with"):
        load_config(changes)


def mark_quantised(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))


def test_a_checkpoint_in_mxfp4_is_unpacked(tmp_path):
    source = tiny.save(tmp_path / "source", "gpt_oss", head_dim=8, intermediate_size=32, num_local_experts=4)
    weights = load_file(file := tmp_path / "source" / "model.safetensors")
    for name in [name for name, weight in weights.items() if weight.ndim == 3]:
        experts, _, outputs = weights.pop(name).shape
        # The codes 2 and 5 stand for 1 and 3, and the scale for 2 ** (124 − 127).
        weights[f"{name}_blocks"] = torch.full((experts, outputs, 1, 16), 0x52, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, 1), 124, dtype=torch.uint8)
    save_file(weights, file, {"format": "pt"})
    mark_quantised(tmp_path / "source", quant_method="mxfp4")
    load_model(tiny.model_settings(model=source), tiny.tokenizer()).save(tmp_path / "saved", {})
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert saved.model.layers[0].mlp.experts.down_proj[0, :4, 0].tolist() == [0.125, 0.375, 0.125, 0.375]


def test_a_checkpoint_in_fp8_is_unpacked(tmp_path):
    source = tiny.save(tmp_path / "source")
    weights = load_file(file := tmp_path / "source" / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.25)
        weights[name] = (4 * weights[name]).to(torch.float8_e4m3fn)
    save_file(weights, file, {"format": "pt"})
    mark_quantised(tmp_path / "source", quant_method="fp8", weight_block_size=[16, 16])
    load_model(tiny.model_settings(model=source), tiny.tokenizer()).save(tmp_path / "saved", {})
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert 0 < relative_error(saved, tiny.model().state_dict()) < 0.04


def test_a_checkpoint_from_bitsandbytes_is_unpacked(tiny_model, tmp_path):
    quantisation.bitsandbytes()
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=four_bits)
    packed.save_pretrained(tmp_path / "source")
    load_model(tiny.model_settings(model=tmp_path / "source"), tiny.tokenizer()).save(tmp_path / "saved", {})
    quantisation.quantise(ours := tiny.model(), 4, torch.float32, CPU)
    quantisation.dequantise(ours)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert relative_error(saved.state_dict(), ours.state_dict()) < 1e-6


def test_any_other_quantised_checkpoint_is_refused_before_it_loads(settings, tmp_path):
    source = tiny.save(tmp_path / "source")
    mark_quantised(tmp_path / "source", quant_method="awq", bits=4)
    with pytest.raises(InputError, match="stored quantised with awq"):
        check(load_config(settings, {"model": source}))
