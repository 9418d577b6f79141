import dataclasses
import random
import types

import pytest
import tiny
import torch
from trajectories import answer

from offbeat.config import Optim
from offbeat.envs.metrics import rollout_metrics
from offbeat.learner.logprobs import _TokenLogprobs
from offbeat.learner.optimiser import learning_rate
from offbeat.methods import PolicyGradient
from offbeat.models import memory
from offbeat.records import Batch, Group, Problem
from offbeat.samples import TrainSample
from offbeat.trainer.update import learn, reference_metrics

TEMPERATURE = 0.7
WIDE = {"hidden_size": 256, "intermediate_size": 320, "vocab_size": 300}  # large enough for the tuned kernels


def stale_groups(model, noise=0.3):
    """Completions of 1, 2, 10 and 50 tokens that end in pad = eos. The last group has no signal."""
    draws, groups = random.Random(0), []
    for length, rewards in ((3, [1, 0, 0, 0.5]), (20, [0, 1, None, 1]), (5, [1, 1, 1, 1])):
        prompt, completions = [4, 5] + [draws.randrange(3, 40) for _ in range(length)], []
        for size, reward in zip((1, 2, 10, 50), rewards, strict=True):
            ids = [draws.randrange(3, 6) for _ in range(size - 1)] + [tiny.END]
            exact = tiny.reference_logprobs(model, prompt, ids, TEMPERATURE).tolist()
            completions.append(answer(ids, [p + draws.gauss(0, noise) for p in exact], reward, prompt))
        groups.append(Group(Problem("q"), completions))
    return groups


def padded(model, groups):
    """Log-distributions, log-probs, old log-probs, advantages and the mask, from one plain padded batch."""
    rows = [(c.first.prompt_ids, c.first) for g in groups for c in g.trajectories]
    ids, mask, old = (
        torch.zeros(len(rows), 80, dtype=dtype) for dtype in (torch.long, torch.float, torch.float)
    )
    for i, (prompt, sample) in enumerate(rows):
        end = len(prompt) + len(sample.token_ids)
        ids[i, :end], mask[i, len(prompt) : end] = torch.tensor(prompt + sample.token_ids), 1
        old[i, len(prompt) : end] = torch.tensor(sample.logprobs)
    distribution = (model(ids).logits[:, :-1] / TEMPERATURE).log_softmax(-1)
    advantages = []
    for group in groups:
        scored = torch.tensor([r for r in group.rewards if r is not None], dtype=torch.float64)
        advantages += [
            0 if r is None else float((r - scored.mean()) / (scored.std(correction=0) + 1e-6))
            for r in group.rewards
        ]
    logp = distribution.gather(2, ids[:, 1:, None])[..., 0]
    return distribution, logp, old[:, 1:], torch.tensor(advantages)[:, None], mask[:, 1:]


def ppo_loss(model, groups):
    _, logp, old, advantage, mask = padded(model, groups)
    ratio = (logp - old).exp()
    return -(torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) * mask).sum() / mask.sum()


def accumulate(learner, groups):
    return learner.accumulate(learner.objective.train_samples(groups, 50, TEMPERATURE, 0))


def assert_same_gradient(learner, plain, tolerance=1e-5):
    found = torch.cat([p.grad.flatten() for p in learner.policy.parameters.values()])
    expected = torch.cat([p.grad.flatten() for p in plain.parameters() if p.requires_grad])
    assert expected.norm() > 1e-3
    assert (found - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize(
    ("kind", "changes"), [*((kind, {}) for kind in tiny.KINDS), ("qwen2", WIDE), ("qwen3", WIDE)]
)
@pytest.mark.parametrize("micro_batch", [1, 40, 90, 4096])
def test_packed_skipping_chunked_grpo_has_the_gradient_of_padded_ppo(kind, changes, micro_batch, monkeypatch):
    changes = changes and changes | {"initializer_range": 0.05}
    plain, learner = (
        tiny.model(kind, **changes),
        tiny.learner(kind, changes, optim={"micro_batch_tokens": micro_batch}),
    )
    monkeypatch.setitem(memory.LOGITS_PER_CHUNK, "cpu", 7 * plain.config.vocab_size)
    groups = stale_groups(plain)
    ppo_loss(plain, groups).backward()
    order = groups[::-1] if micro_batch == 90 else groups
    update = accumulate(learner, order)
    assert learner.policy.tuned and update.clipped_tokens > 0 and len(update.logprobs) == 7
    assert_same_gradient(learner, plain)


@pytest.mark.parametrize("path", ["auto", "plain"])
@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_other_ways_to_the_same_gradient(path, recompute, lora):
    changes = WIDE | {"initializer_range": 0.05}
    optim = {"gradient_checkpointing": recompute, "micro_batch_tokens": 150}
    learner, other = (
        tiny.learner("llama", changes, lora=lora, optim=optim, speed={"path": p}) for p in (path, "plain")
    )
    for side in (learner, other):
        for name, parameter in side.policy.parameters.items():
            if "lora_B" in name:
                parameter.data.fill_(0.01)
    groups = stale_groups(plain := other.policy.model.module)
    ppo_loss(plain, groups).backward()
    accumulate(learner, groups)
    assert_same_gradient(learner, plain)


def test_gspo_matches_autograd_on_its_own_objective(monkeypatch):
    monkeypatch.setitem(memory.LOGITS_PER_CHUNK, "cpu", 300)
    plain, learner = tiny.model(), tiny.learner(algorithm="gspo")
    groups = stale_groups(plain, noise=2e-3)
    _, logp, old, advantage, mask = padded(plain, groups)
    ratio = (((logp - old) * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)).exp()
    (-torch.min(ratio * advantage, ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantage).mean()).backward()
    assert accumulate(learner, groups).clipped_tokens > 0
    assert_same_gradient(learner, plain)


def test_the_kl_and_entropy_terms_and_their_metrics():
    start, plain = tiny.model("qwen2"), tiny.model("qwen2")
    learner = tiny.learner("qwen2", algorithm={"name": "grpo", "kl_coef": 0.3, "entropy_coef": 0.2})
    for parameter in [*plain.parameters(), *learner.policy.parameters.values()]:
        parameter.data.mul_(1.1)
    groups = stale_groups(start)
    distribution, logp, _, _, mask = padded(plain, groups)
    first, reference, *_ = (part.detach() for part in padded(start, groups))
    entropy = -(distribution.exp() * distribution).sum(-1)
    terms = 0.3 * ((reference - logp).exp() - (reference - logp) - 1) - 0.2 * entropy
    (ppo_loss(plain, groups) + (terms * mask).sum() / mask.sum()).backward()
    accumulate(learner, groups)
    assert_same_gradient(learner, plain)

    samples = learner.objective.train_samples(groups, 50, TEMPERATURE, 0)
    drift = reference_metrics(samples, learner.reference_stats(samples))
    kl = (distribution.exp() * (distribution - first)).sum(-1)
    assert [drift["kl"], drift["entropy"]] == pytest.approx(
        [((x * mask).sum() / mask.sum()).item() for x in (kl, entropy)], rel=1e-4
    )


def test_likelihood_targets_join_the_gradient_and_a_loss_mask_leaves_tokens_out():
    plain, learner = tiny.model(), tiny.learner()
    groups = stale_groups(plain)
    (
        ppo_loss(plain, groups) - 0.3 * tiny.reference_logprobs(plain, [9, 8], [7, 6, 5])[[0, 2]].sum()
    ).backward()
    extra = TrainSample([9, 8], [7, 6, 5], weight=0.3, loss="nll", loss_mask=[True, False, True])
    learner.accumulate([*learner.objective.train_samples(groups, 50, TEMPERATURE, 0), extra])
    assert_same_gradient(learner, plain)


def test_tokens_that_the_model_did_not_write_count_in_no_loss_or_metric():
    """5 tokens of the model, 20 of a tool and 3 of the model, beside a completion of 4."""
    learner, plain = tiny.learner(algorithm="rec-oneside-nois", log={"kl_share": 1}), tiny.model()
    mask = torch.tensor([True] * 5 + [False] * 20 + [True] * 3)
    long, short = list(range(3, 31)), [7, 8, 9, tiny.END]
    for weight in [*learner.policy.parameters.values(), *plain.parameters()]:
        weight.data.mul_(1.1)
    now, then = (
        torch.cat([model(torch.tensor([[4, *ids[:-1]]])).logits[0] for ids in (long, short)]).log_softmax(-1)
        for model in (plain, tiny.model())
    )
    logp, own = now[range(32), long + short], torch.cat([mask, torch.ones(4, dtype=torch.bool)])
    old = logp.detach() - 9 * ~own
    old[0] -= 1.2  # the one token that the mask removes
    episodes = [
        answer(long, old[:28].tolist(), 1, [4], mask=mask.tolist()),
        answer(short, old[28:].tolist(), 0, [4]),
    ]
    groups = [Group(Problem("q"), episodes)]

    method = PolicyGradient(types.SimpleNamespace(config=learner.config))
    found = learn(Batch(0, 0, groups, metrics=rollout_metrics(groups)), learner, method, learner.config)
    expected = {
        "tokens": 12,
        "response_length": 6,
        "clip_fraction": 1 / 12,
        "sampler_gap": 1.2 / 12,
        "loss": (0.5 * (logp[28:].sum() - logp[:28][mask][1:].sum()) / 12).item(),
        "kl": (now.exp() * (now - then)).sum(-1)[own].mean().item(),
        "entropy": -(now.exp() * now).sum(-1)[own].mean().item(),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_bf16_arithmetic_stays_close():
    changes = WIDE | {"initializer_range": 0.05}
    plain, learner = tiny.model(**changes), tiny.learner("llama", changes, dtype="bfloat16")
    groups = stale_groups(plain, noise=0)
    ppo_loss(plain, groups).backward()
    accumulate(learner, groups)
    assert learner.policy.tuned
    assert_same_gradient(learner, plain, tolerance=5e-2)


def test_the_learner_applies_the_temperature():
    learner = tiny.learner()
    learner.policy.model.logits = lambda hidden: torch.tensor([[0.0, 1.0]])
    assert learner.logprobs([TrainSample([4], [1], temperature=0.5)]) == [[pytest.approx(-0.1269, abs=1e-4)]]


def test_torchs_token_logprobs_against_autograd():
    logits = torch.randn(
        3, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    ).requires_grad_()
    ids, weights = torch.tensor([0, 4, 4]), torch.tensor([1.0, -2.0, 0.5])
    (found,) = torch.autograd.grad((_TokenLogprobs.apply(logits, ids) * weights).sum(), logits)
    (expected,) = torch.autograd.grad((logits.log_softmax(-1)[range(3), ids] * weights).sum(), logits)
    torch.testing.assert_close(found, expected)


def test_steps_match_torchs_adamw_even_with_nothing_to_learn():
    plain = tiny.model()
    groups, learner = stale_groups(plain), tiny.learner(optim={"lr": 1e-3, "grad_clip": 0.5})
    adamw = torch.optim.AdamW(plain.parameters(), lr=1e-3, weight_decay=0.01)
    for batch in [groups, groups[2:], groups]:
        adamw.zero_grad()
        ppo_loss(plain, batch).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        adamw.step()
        accumulate(learner, batch)
        assert learner.optim_step(1e-3).grad_norm == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(
        learner.policy.model.module.state_dict(), plain.state_dict(), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("advantage", [float("nan"), float("inf"), 1e38])
def test_a_gradient_that_is_not_finite_reaches_nothing(advantage):
    learner = tiny.learner(optim={"lr": 1e-2})
    learner.accumulate([TrainSample([4], [5, 6], [-4.0, -4.0], -advantage, 1.0)])
    assert learner.optim_step(1e-2).skipped
    torch.testing.assert_close(
        learner.policy.model.module.state_dict(), tiny.model().state_dict(), atol=0, rtol=0
    )
    assert not any(tensor.any() for tensor in learner.optimiser.state.values())


def test_out_of_memory_halves_the_micro_batch(monkeypatch, caplog):
    plain, learner, passes = tiny.model(), tiny.learner(optim={"micro_batch_tokens": 100}), []
    forward = learner.policy.forward

    def cramped(targets, prefix):
        passes.append(targets)
        if len(passes) == 2:  # after one micro-batch has already added its gradient
            raise torch.OutOfMemoryError
        return forward(targets, prefix)

    monkeypatch.setattr(learner.policy, "forward", cramped)
    groups = stale_groups(plain)
    ppo_loss(plain, groups).backward()
    accumulate(learner, groups)
    assert "halving the micro-batch to 50 tokens" in caplog.text
    assert_same_gradient(learner, plain)


def test_learning_rates():
    optim = Optim(lr=1.0, warmup_steps=2, decay="linear")
    assert [learning_rate(step, 6, optim) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert learning_rate(4, 6, dataclasses.replace(optim, decay="cosine")) == pytest.approx(0.5)
