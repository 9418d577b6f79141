import pytest
import tiny
import torch

from offbeat.errors import InputError
from offbeat.models import load_architecture, load_model, prompt_limit
from offbeat.models.architectures import after_head
from offbeat.samples import TrainSample

EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
TUNED = [
    *((kind, {}) for kind in tiny.KINDS),
    ("mistral", {"sliding_window": 9}),
    ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2, **EXPERTS}),
    ("granite", {"logits_scaling": 8.0, "attention_multiplier": 0.3}),
    ("cohere", {"logit_scale": 0.25}),
    ("phi3", {}),
    ("gpt_neox", {}),
]


@pytest.mark.parametrize(("kind", "changes"), TUNED)
@pytest.mark.parametrize("path", ["auto", "plain"])
def test_logprobs_match_transformers_alone_and_beside_a_long_prompt(kind, changes, path):
    learner, plain = tiny.learner(kind, changes, **{"speed.path": path}), tiny.model(kind, **changes)
    assert learner.policy.tuned == (path == "auto")
    short, long = [4, 5, 6], list(range(3, 43))
    targets = [
        TrainSample(p, c, temperature=0.7)
        for p in (short, long)
        for c in ([7, 8, tiny.END], list(range(9, 30)))
    ]
    for target, found in zip(targets, learner.logprobs(targets), strict=True):
        expected = tiny.reference_logprobs(plain, target.prompt_ids, target.token_ids, 0.7)
        assert found == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes", "raw", "expected"),
    [
        ("gemma2", {"final_logit_softcapping": 30.0}, [60.0, 0], -28.92),
        ("granite", {"logits_scaling": 8.0}, [0, 8.0], -0.3133),
    ],
)
def test_the_models_last_step_is_applied(kind, changes, raw, expected):
    found = after_head(tiny.model(kind, **changes).config, torch.tensor(raw)).log_softmax(0)[1]
    assert found.item() == pytest.approx(expected, abs=1e-3)


def with_an_unknown_soft_cap():
    model = tiny.model()
    model.register_forward_hook(
        lambda _, __, output: output.__setitem__("logits", (output.logits / 60).tanh() * 60)
    )
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny.model("bloom"),
        with_an_unknown_soft_cap,
    ],
)
def test_a_model_that_the_tuned_path_cannot_serve_takes_the_plain_one(make, caplog):
    learner = tiny.learner_of(make())
    assert not learner.policy.tuned
    assert [record.message.startswith("Taking the plain path") for record in caplog.records] == [True]
    expected = tiny.reference_logprobs(make(), [4, 5], [6, 7]).tolist()
    assert learner.logprobs([TrainSample([4, 5], [6, 7]), TrainSample([3] * 9, [8])])[0] == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_reference_model_is_kept_exactly(dtype, stored):
    learner, samples = (
        tiny.learner_of(tiny.model().to(stored).float(), dtype=dtype),
        [TrainSample([4, 5], [6, 7])],
    )
    before = learner.logprobs(samples)
    for weight in learner.policy.parameters.values():
        weight.data.mul_(1.1)
    learner.policy.cast()
    after = learner.logprobs(samples)
    assert learner.logprobs(samples, reference=True) == before != after
    assert learner.logprobs(samples) == after


def test_a_models_own_code_is_not_run_unless_asked_for(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="trust_remote_code=true"):
        load_architecture(tiny.model_settings(model=tmp_path))
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_are_refused(tmp_path):
    tiny.model().config.save_pretrained(tmp_path)
    torch.save(tiny.model().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        load_model(tiny.model_settings(model=tmp_path), tiny.tokenizer())


def test_max_tokens_must_leave_room_for_a_prompt():
    architecture = tiny.model(max_position_embeddings=64).config
    assert prompt_limit(architecture, 16) == 48
    with pytest.raises(InputError, match=r"rollout\.max_tokens is 64"):
        prompt_limit(architecture, 64)
