"""A model either gets its own numbers, on whichever path, or is refused before it trains."""

import json

import families
import pytest
import tiny
from runs_support import train

from offbeat.errors import InputError
from offbeat.inference import sampling
from offbeat.inference.fused import FusedDecoder
from offbeat.learner.fused import KernelPackedPlan

ODD = {
    "mixtral": {"num_local_experts": 2},
    "qwen2_moe": {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    | {"num_experts_per_tok": 2, "num_experts": 2, "mlp_only_layers": [0]},
    "mistral": {"sliding_window": 5},
    "bloom": {},
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize("kind", ODD)
def test_odd_architectures_train_without_a_gap(settings, tmp_path, caplog, kind, dtype, tolerance):
    run = train(settings, model=tiny.save(tmp_path / kind, kind, **ODD[kind]), dtype=dtype, steps=2)
    assert all(row["sampler_gap"] < tolerance and row["grad_norm"] > 0 for row in run.metrics)
    plain = json.loads((run.path / "run.json").read_text())["speed_path"] == "plain"
    assert caplog.text.count("Taking the plain path") == plain == (kind == "bloom")


def test_a_window_that_only_generate_would_apply_leaves_no_gap(settings, tmp_path):
    run = train(settings, model=tiny.save(tmp_path / "stray", sliding_window=5), steps=1)
    assert run.metrics[0]["sampler_gap"] < 1e-4


def test_a_model_that_magnifies_rounding_is_not_taken_for_faulty():
    built = families.model("qwen3_5_moe", initializer_range=0.2)
    assert tiny.learner_of(built, dtype="bfloat16").policy.tuned


def wrong_value(output):
    return output.roll(1, 0)


def wrong_gradient(output):
    return output.detach() + 3 * (output - output.detach())


def raises(output):
    raise IndexError("no such row")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("plan", "fault", "reason"),
    [
        (KernelPackedPlan, wrong_value, "logits"),
        (KernelPackedPlan, wrong_gradient, "gradient"),
        (FusedDecoder, wrong_value, "between sampling and learning"),
        (FusedDecoder, raises, "no such row"),
    ],
)
def test_a_fault_in_any_pass_leads_to_the_plain_path(
    settings, monkeypatch, caplog, dtype, plan, fault, reason
):
    name = "attend" if plan is KernelPackedPlan else "__call__"
    sound = getattr(plan, name)
    monkeypatch.setattr(plan, name, lambda *given: fault(sound(*given)))
    run = train(settings, dtype=dtype, steps=1)
    assert [reason in record.message for record in caplog.records if "plain path" in record.message] == [True]
    assert json.loads((run.path / "run.json").read_text())["speed_path"] == "plain"
    assert run.metrics[0]["sampler_gap"] < (1e-5 if dtype == "float32" else 0.03)


def test_a_model_that_disagrees_with_itself_is_refused(monkeypatch):
    draw = sampling.draw
    monkeypatch.setattr(sampling, "draw", lambda logits, *rest: draw(2 * logits, *rest))
    with pytest.raises(InputError, match="even on the plain path"):
        tiny.engine(tiny.model(), speed={"path": "plain"})


def test_a_model_with_no_backward_pass_is_refused(settings, tmp_path):
    shape = {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [32, 32], "attn_layers": ["local"]}
    with pytest.raises(InputError, match="cannot be trained, even on the plain path"):
        train(settings, model=tiny.save(tmp_path / "reformer", "reformer", is_decoder=True, **shape))


def longrope(folder, switch, short=1.0):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [short] * 4, "long_factor": [8.0] * 4}
    return tiny.save(folder, "phi3", rope_parameters=rope, original_max_position_embeddings=switch)


def test_longrope_never_crosses_its_switch(settings, tmp_path):
    with pytest.raises(InputError, match="longrope"):  # prompts of 14 tokens, and 8 more
        train(settings, model=longrope(tmp_path / "crosses", 18))
    with pytest.raises(InputError, match="longrope"):
        train(settings, model=tmp_path / "crosses", rollout={"max_tokens": 30})
    for name, model in {
        "a": longrope(tmp_path / "below", 22),
        "b": longrope(tmp_path / "same", 18, 8.0),
    }.items():
        assert all(
            row["sampler_gap"] < 1e-4 for row in train(settings, model=model, output=tmp_path / name).metrics
        )
