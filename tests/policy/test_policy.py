"""`offbeat.load` and its methods, against plain autograd and torch's AdamW."""

import math
import runpy
import types
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from runs_support import relative_error, train

import offbeat
from offbeat.config.presets import PRESETS
from offbeat.errors import InputError, RunError

HERE = {"device": "cpu", "dtype": "float32"}
PROMPTS = ["what is 1+1?", [{"role": "user", "content": "hi"}], [4, 5, 6]]


@pytest.fixture
def policy(tiny_model):
    with offbeat.load(tiny_model, **HERE) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    """One policy for the tests that take no step."""
    with offbeat.load(tiny.save(tmp_path_factory.mktemp("tiny")), **HERE) as loaded:
        yield loaded


def draw(policy, **options):
    groups = policy.sample(PROMPTS, **{"n": 2, "max_tokens": 6, "seed": 0} | options)
    return [sample for group in groups for sample in group]


def exact(model, sample):
    return tiny.reference_logprobs(model, sample.prompt_ids, sample.token_ids, sample.temperature)


def assert_drawn_by(model, samples):
    for sample in samples:
        assert sample.logprobs == pytest.approx(exact(model, sample).tolist(), abs=1e-4)


def gradient(policy):
    return {name: weight.grad for name, weight in policy.learner.policy.parameters.items()}


def clipped(logp, old, advantage):
    ratio = (logp - old).exp()
    return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


def assert_follows_autograd(policy, plain, loss):
    """Two steps on one stale batch, each in two calls, with advantages for samples and for tokens."""
    adamw = torch.optim.AdamW([p for p in plain.parameters() if p.requires_grad], lr=3e-3, weight_decay=0.01)
    samples = draw(policy, temperature=0.8)
    assert_drawn_by(plain, samples)
    advantages = [1.0, -0.5, 0.0] + [np.linspace(-1, 2, len(one.token_ids)) for one in samples[3:]]
    for _ in range(2):
        adamw.zero_grad()
        for one, advantage in zip(samples, advantages, strict=True):
            clipped(exact(plain, one), torch.tensor(one.logprobs), torch.tensor(advantage)).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        adamw.step()
        policy.forward_backward(samples[:4], advantages[:4], loss=loss)
        policy.logprobs(samples), draw(policy)  # neither disturbs the gradient so far
        policy.forward_backward(samples[4:], advantages[4:], loss=loss)
        assert policy.optim_step(lr=3e-3) == pytest.approx(norm.item(), rel=1e-3)
    for one, found in zip(samples, policy.logprobs(samples), strict=True):
        assert found == pytest.approx(exact(plain, one).tolist(), abs=2e-3) and found != one.logprobs
    for one in draw(policy, seed=1):
        assert one.logprobs == pytest.approx(exact(plain, one).tolist(), abs=2e-3)


@pytest.mark.parametrize("loss", ["grpo", clipped])
def test_steps_are_those_of_autograd_and_the_saved_model_has_them(policy, loss, tmp_path):
    assert policy.hardware["path"] == "tuned"
    assert_follows_autograd(policy, tiny.model(), loss)
    policy.save(tmp_path / "saved")
    assert_drawn_by(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), draw(policy))


def test_lora_trains_and_saves_an_adapter(tiny_model, tmp_path):
    def saved():
        policy.save(tmp_path / "adapter")
        return peft.PeftModel.from_pretrained(tiny.model(), tmp_path / "adapter", is_trainable=True).eval()

    with offbeat.load(tiny_model, lora={"rank": 2}, **HERE) as policy:
        assert policy.hardware["path"] == "tuned"
        assert_follows_autograd(policy, saved(), "grpo")
        assert_drawn_by(saved(), draw(policy))


def test_a_cluster_of_two_learners_is_the_same_to_its_caller(tiny_model, tmp_path):
    import ray

    with offbeat.load(tiny_model, cluster={"learners": 2}, **HERE) as policy:
        assert_follows_autograd(policy, tiny.model(), clipped)
        samples = draw(policy)
        with pytest.raises(InputError, match="loss failed with ZeroDivisionError"):
            policy.forward_backward(samples, 1.0, loss=lambda logp, old, advantage: 1 / 0)
        policy.save(tmp_path / "saved")
    assert not ray.is_initialized()
    assert_drawn_by(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), samples)


def test_a_call_that_fails_or_runs_out_of_memory_keeps_the_earlier_calls_gradient(tiny_model, monkeypatch):
    policy, plain = offbeat.load(tiny_model, optim={"micro_batch_tokens": 8}, **HERE), tiny.model()
    samples, passes = draw(policy), []
    sum(-exact(plain, one).sum() for one in samples).backward()

    def second_pass_raises(error, then):
        def call(*arguments):
            passes.append(None)
            if len(passes) == 2:
                raise error
            return then(*arguments)

        passes.clear()
        return call

    policy.forward_backward(samples[:2], 1.0, loss="sft")
    with pytest.raises(KeyboardInterrupt):
        policy.forward_backward(samples, 1.0, loss=second_pass_raises(KeyboardInterrupt, clipped))
    policy.forward_backward(samples[2:3], 1.0, loss="sft")
    model = policy.learner.policy
    monkeypatch.setattr(model, "forward", second_pass_raises(torch.OutOfMemoryError, model.forward))
    policy.forward_backward(samples[3:], 1.0, loss="sft")
    assert policy.learner.max_tokens == 4
    assert relative_error(gradient(policy), {n: p.grad for n, p in plain.named_parameters()}) < 1e-5


def test_every_preset_is_a_loss_and_on_fresh_samples_most_are_reinforce(policy):
    samples, norms = draw(policy), {}
    for name in PRESETS:
        policy.forward_backward(samples, [1, -1] * 3, loss=name)
        norms[name] = policy.optim_step(lr=0)
        samples = draw(policy)
    assert [name for name in PRESETS if norms[name] != pytest.approx(norms["reinforce"], rel=1e-4)] == [
        "asymre"
    ]
    policy.optim_step(lr=0)
    with pytest.raises(InputError, match="'score_centering': 8"):
        policy.forward_backward(samples, 1.0, loss="trl-async")


def test_given_tokens_need_no_logprobs_and_a_mask_leaves_some_out(policy):
    row = {"prompt_ids": [4, 5], "token_ids": torch.tensor([6, 7, 8]), "loss_mask": [1, 0, 1]}
    expected = -tiny.reference_logprobs(plain := tiny.model(), [4, 5], [6, 7, 8])[[0, 2]].sum()
    expected.backward()
    with torch.no_grad():
        assert policy.forward_backward([row], [1], loss="grpo") == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradient(policy), {n: p.grad for n, p in plain.named_parameters()}) < 1e-5


def test_a_step_that_is_not_finite_changes_nothing(policy, caplog):
    samples = draw(policy)
    policy.forward_backward(samples, 1.0, loss=lambda logp, old, advantage: logp * math.nan)
    assert math.isnan(policy.optim_step(lr=1.0)) and "not finite" in caplog.text
    assert draw(policy) == samples and policy.optim_step(lr=0) == 0


def test_seeds_and_options_of_sampling(unchanged):
    samples = draw(unchanged)
    assert samples == draw(unchanged) != draw(unchanged, seed=1) and samples[0] != samples[1]
    assert draw(unchanged, seed=None) != draw(unchanged, seed=None)
    assert samples[0].prompt_ids[-12:] == tiny.tokenizer().encode(PROMPTS[0])
    assert samples[5].prompt_ids == [4, 5, 6]
    for one in samples:
        assert one.text == tiny.tokenizer().decode(one.token_ids, skip_special_tokens=True)
        assert one.truncated == (one.token_ids[-1] != tiny.END)
    greedy, narrow = draw(unchanged, temperature=0), draw(unchanged, top_k=2)
    assert greedy[0] == greedy[1] and unchanged.sample([]) == []
    for one, found in zip(greedy + narrow, unchanged.logprobs(greedy + narrow), strict=True):
        assert found == pytest.approx(one.logprobs, abs=1e-4)


def test_a_run_loads_with_its_weights_template_and_adapters(settings, tmp_path):
    run = train(
        settings, lora={"rank": 2}, steps=2, checkpoint={"every": 1}, **{"data.template": "q: {prompt}"}
    )
    plain = peft.PeftModel.from_pretrained(tiny.model(), run.path / "model")
    for source, changes in ((run, {}), (run.path, {"lora": None})):
        with offbeat.load(source, **changes) as policy:
            assert_drawn_by(plain, samples := draw(policy))
            assert "q: what is" in policy.tokenizer.decode(samples[0].prompt_ids)
    with offbeat.load(run, step=1) as earlier:
        assert earlier.logprobs(samples)[0] != pytest.approx(samples[0].logprobs, abs=1e-4)
    with pytest.raises(InputError, match="only the run's own lora"):
        offbeat.load(run, step=1, lora=None)


def test_a_loaded_model_is_copied():
    with offbeat.load(model := tiny.model(), tokenizer=tiny.tokenizer(), **HERE) as policy:
        assert_drawn_by(model, draw(policy))
    with pytest.raises(RunError, match="closed"):
        draw(policy)


def test_saving_never_deletes_a_users_file(unchanged, tmp_path):
    unchanged.save(tmp_path / "saved"), unchanged.save(tmp_path / "saved")
    (tmp_path / "saved/notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"holds notes\.txt"):
        unchanged.save(tmp_path / "saved")
    with pytest.raises(RunError, match="Cannot write"):
        unchanged.save(tmp_path / "saved/notes.txt")
    assert (tmp_path / "saved/notes.txt").read_text() == "mine" and len(list(tmp_path.iterdir())) == 1


ROW = types.SimpleNamespace(prompt_ids=[4], token_ids=[5, 6])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.sample("hi"), "prompts is 'hi', but must be a list"),
        (lambda p: p.sample([4, 5]), r"prompts\[0\] is 4"),
        (lambda p: p.sample([{"role": "user", "content": "hi"}]), "Put a single prompt in a list"),
        (lambda p: p.sample(["a", " "]), r"prompts\[1\] is empty"),
        (lambda p: p.sample([[]]), r"prompts\[0\] is empty"),
        (lambda p: p.sample([[{"role": "user", "content": [{"type": "image"}]}]]), "holds a picture"),
        (lambda p: p.sample([[4, 9999]]), "holds 9999"),
        (lambda p: p.sample(["a" * 600]), "room for 512"),
        (lambda p: p.sample(["a"], n=0), "n is 0"),
        (lambda p: p.sample(["a"], max_tokens=0), "max_tokens is 0"),
        (lambda p: p.sample(["a"], temperature=-1), "temperature is -1"),
        (lambda p: p.sample(["a"], max_token=3), "Did you mean max_tokens"),
        (lambda p: p.logprobs([[ROW]]), "Join the groups"),
        (lambda p: p.logprobs([{"prompt_ids": [4], "token_ids": [5], "logprobs": [0, 0]}]), "2 logprobs"),
        (lambda p: p.forward_backward([ROW], [1, 2]), "1 samples and 2 advantages"),
        (lambda p: p.forward_backward([ROW], [[1, 2, 3]]), r"advantages\[0\] has 3 values"),
        (lambda p: p.forward_backward([ROW], [math.nan]), "must hold finite numbers"),
        (lambda p: p.forward_backward([ROW], [None]), "must hold finite numbers"),
        (lambda p: p.forward_backward([ROW], [1], loss="grpoo"), "Did you mean grpo"),
        (lambda p: p.forward_backward([ROW], [1], loss=lambda x, y, z: x.sum()), "loss must return 2 values"),
        (lambda p: p.forward_backward([ROW], [1], loss=lambda x, y, z: y * z), "loss has no gradient"),
        (lambda p: p.forward_backward([ROW], [1], loss=lambda x: x), "loss failed with TypeError"),
        (lambda p: p.optim_step(lr=-1), "lr is -1"),
        (lambda p: offbeat.load("./absent"), "no folder"),
        (lambda p: offbeat.load(p.config.model, lora={"rnak": 2}), "Did you mean lora.rank"),
        (lambda p: offbeat.load(p.config.model, step=3), "this is a model"),
    ],
)
def test_bad_input_is_named(unchanged, call, message):
    with pytest.raises(InputError, match=message):
        call(unchanged)


def test_the_example_runs(tiny_model, tmp_path, monkeypatch, capsys):
    file, load = Path(__file__).parents[2] / "examples/own_loop.py", offbeat.load
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(offbeat, "load", lambda name: load(tiny_model, **HERE), raising=False)
    runpy.run_path(str(file))
    assert "step 14" in capsys.readouterr().out and list(Path("reverser").glob("*.safetensors"))
    assert len(file.read_text().splitlines()) < 60
