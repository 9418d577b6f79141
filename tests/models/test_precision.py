"""bf16, as most users run it."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from runs_support import assert_same_run, train, weights
from safetensors.torch import load_file, save_file

import offbeat
from offbeat.config import ModelSettings
from offbeat.errors import InputError
from offbeat.models import load_model
from offbeat.models.precision import dither
from offbeat.samples import TrainSample


def test_the_worked_value():
    found = dither(torch.full((1000, 1000), 1 + 2**-10), "w").float()
    assert set(found.unique().tolist()) == {1, 1 + 2**-7}
    assert (found > 1).float().mean().item() == pytest.approx(1 / 8, abs=3e-3)
    assert dither(torch.full((10**6,), -1 - 2**-10), "w").double().mean() == pytest.approx(
        -1 - 2**-10, abs=3e-5
    )


def test_what_bf16_can_hold_stays_as_it_is():
    exact = torch.cat([torch.randn(300_000), torch.tensor([0.0, -0.0, torch.inf, -torch.inf])]).bfloat16()
    assert torch.equal(dither(exact.float(), "w"), exact)


def test_the_noise_depends_on_the_name_and_the_index_alone():
    weight = torch.randn(700, 500, generator=torch.Generator().manual_seed(0))
    whole = dither(weight, "a.weight")
    assert torch.equal(dither(weight[300:], "a.base_layer.weight", start=300 * 500), whole[300:])
    assert torch.equal(dither(weight.T.contiguous().T, "a.weight"), whole)
    assert not torch.equal(dither(weight, "b.weight"), whole)
    # Stored runs resume on the same bf16 model only while these stay what they are.
    assert (dither(torch.full((12,), 1 + 2**-8), "w") > 1).int().tolist() == [
        0,
        0,
        1,
        1,
        0,
        0,
        0,
        1,
        1,
        1,
        0,
        0,
    ]


def test_a_small_update_reaches_the_bf16_model():
    model = tiny.model(hidden_size=256, initializer_range=0.05).bfloat16().float()
    policy, targets = tiny.learner_of(model, dtype="bfloat16").policy, [TrainSample([4, 5], [6, 7, 8])]

    def logprob():
        hidden = policy.forward(targets)
        return hidden.logits(hidden.states).log_softmax(-1)[range(3), [6, 7, 8]].sum()

    policy.zero_gradients()
    (before := logprob()).backward()
    promised = 0.0
    for parameter in policy.parameters.values():
        parameter.data += 1e-5 * parameter.grad.sign()  # a twentieth of bf16's spacing
        promised += 1e-5 * parameter.grad.abs().sum().item()
    policy.cast()
    assert (logprob() - before).item() == pytest.approx(promised, rel=0.2)


def test_learner_engine_and_sync_hold_the_same_dithered_model():
    expected = {name: dither(weight, name) for name, weight in tiny.model().named_parameters()}
    learner = tiny.learner(dtype="bfloat16")
    for model in (
        learner.policy.model,
        learner.reference.policy.model,
        tiny.engine(tiny.model(), dtype="bfloat16").model,
    ):
        torch.testing.assert_close(dict(model.weights(merged=True)), expected, atol=0, rtol=0)
        assert all(
            torch.equal(w.float(), expected[name].float()) for name, w in model.module.named_parameters()
        )


def test_merging_adapters_keeps_an_update_far_below_the_spacing():
    policy = tiny.learner(changes={"hidden_size": 256}, dtype="bfloat16", lora={"rank": 1, "alpha": 1}).policy
    before = {name: weight.clone() for name, weight in policy.model.weights(merged=True)}
    for parameter in policy.parameters.values():
        parameter.data.fill_(2**-8)
    policy.cast()
    name = "model.layers.0.self_attn.q_proj.weight"
    moved = dict(policy.model.weights(merged=True))[name].double() - before[name].double()
    assert moved.mean().item() == pytest.approx(2**-16, rel=0.15)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_bf16_run_resumes_exactly_and_saves_its_fp32_weights(settings, tmp_path, lora):
    settings |= {"dtype": "bfloat16", "lora": lora, "optim": {"lr": 1e-4}}
    settings["data"]["holdout"] = 0.3
    whole = train(settings, steps=4)
    assert_same_run(
        offbeat.resume(train(settings, steps=2, output=tmp_path / "b"), steps=4), whole, evals=False
    )
    (file,) = (whole.path / "model").glob("*.safetensors")
    saved, masters = (
        torch.cat([t.flatten() for _, t in sorted(s.items())]) for s in (load_file(file), weights(whole))
    )
    assert torch.equal(saved, masters) and not torch.equal(saved, saved.bfloat16().float())
    if not lora:
        assert offbeat.evaluate(whole) | {"version": 4} == whole.evals[-1]


def with_large_biases(kind, **changes):
    shape = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
    rope = {"rope_type": "default", "rope_theta": 1e6}
    model = tiny.model(kind, **shape, rope_parameters=rope, initializer_range=0.05, **changes)
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias.data.view(2, 128)[:, [63, 127]] = 30
    attention.k_proj.bias.data[[63, 127]] = 300
    attention.k_proj.weight.data[[63, 127]] = 0
    return model


@pytest.mark.parametrize(("path", "expected"), [("auto", "tuned"), ("plain", "plain")])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2", {}),
        ("gemma2", {"attention_bias": True, "attn_logit_softcapping": 1e4, "query_pre_attn_scalar": 128}),
    ],
)
def test_scores_in_the_thousands_leave_no_gap(settings, tmp_path, kind, changes, path, expected):
    with_large_biases(kind, **changes).save_pretrained(tmp_path / "biased")
    tiny.tokenizer().save_pretrained(tmp_path / "biased")
    sizes = {"rollout": {"max_tokens": 40}, "steps": 1}
    run = train(settings, model=tmp_path / "biased", dtype="bfloat16", speed={"path": path}, **sizes)
    assert json.loads((run.path / "run.json").read_text())["speed_path"] == expected
    assert run.metrics[0]["sampler_gap"] < 0.02 and run.metrics[0]["clip_fraction"] < 0.01


def test_a_checkpoint_that_lacks_weights_is_refused_by_their_names(settings, tmp_path):
    file = Path(tiny.save(tmp_path / "model"), "model.safetensors")
    stored = load_file(file)
    del stored["lm_head.weight"]
    save_file(stored | {"model.norm.weight": torch.ones(3)}, file)
    with pytest.raises(InputError, match=r"would be random: lm_head\.weight, model\.norm\.weight"):
        train(settings, model=file.parent)
    assert not Path(settings["output"]).exists()


def test_an_adapter_names_its_base_from_anywhere_and_must_be_whole(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(settings["model"]).parent)
    run = train(settings, model=Path(settings["model"]).name, lora={"rank": 2}, steps=1)
    monkeypatch.chdir(tmp_path)
    config, file = tiny.config(model=run.path / "model"), run.path / "model" / "adapter_model.safetensors"
    assert not torch.equal(
        *(
            m.model.layers[0].mlp.up_proj.weight
            for m in (load_model(ModelSettings.of(config), None).module, tiny.model())
        )
    )
    save_file({name: t for name, t in load_file(file).items() if "1.mlp.up_proj.lora_A" not in name}, file)
    with pytest.raises(InputError, match=r"1\.mlp\.up_proj\.lora_A"):
        load_model(ModelSettings.of(config), None)
