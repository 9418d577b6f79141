"""Score centering: its known answer, the learner against a plain version, and the record in every engine."""

import dataclasses
import json

import pytest
import tiny
import torch
from runs_support import relative_error, train

from offbeat.algorithms import Objective, Tokens, Top
from offbeat.config import Algorithm
from offbeat.errors import InputError
from offbeat.inference import generate
from offbeat.samples import Request, TrainSample, Truncation


def expected_update(p, q, advantages, k, **fields):
    """Of the logits, over one token that is drawn from q, whose likeliest come first."""
    logits, q = torch.tensor(p).log().requires_grad_(), torch.tensor(q)
    logp = logits.log_softmax(0)
    top = Top(logp[:k].expand(len(q), k), q[:k].log().expand(len(q), k)) if k else None
    tokens = Tokens(logp, q.log(), torch.tensor(advantages), q, torch.zeros(len(q)), top=top)
    Objective(Algorithm.parse({"name": "reinforce"} | fields)).loss(tokens)[0].backward()
    return (-logits.grad).tolist()


@pytest.mark.parametrize("baseline", [0.0, 0.6, -3.0])
def test_the_known_answer_holds_for_every_baseline(baseline):
    advantages = [reward - baseline for reward in (1, 0, 0)]
    found = expected_update([0.5, 0.3, 0.2], [0.6, 0.3, 0.1], advantages, 3)
    assert found == pytest.approx([0.24, -0.18, -0.06], abs=1e-6)


def test_the_known_answer_uncentred():
    found = expected_update([0.5, 0.3, 0.2], [0.6, 0.3, 0.1], [1.0, 0, 0], 0)
    assert found == pytest.approx([0.30, -0.18, -0.12], abs=1e-6)


@pytest.mark.parametrize("advantage", [1.0, -1.0])
@pytest.mark.parametrize("weight", ["one", "ratio", "capped-ratio", lambda ratio, advantage: ratio**0.5])
@pytest.mark.parametrize("mask", ["none", "one-side", "two-side", "ring"])
def test_a_constant_advantage_moves_nothing_when_the_rest_of_q_is_p_rescaled(weight, mask, advantage):
    case = [0.1, 0.3, 0.4, 0.2], [0.4, 0.3, 0.2, 0.1], [advantage] * 4
    assert expected_update(*case, 2, weight=weight, mask=mask) == pytest.approx([0] * 4, abs=1e-6)
    if (weight, mask) != ("ratio", "none"):  # which has no bias to take out
        assert expected_update(*case, 0, weight=weight, mask=mask) != pytest.approx([0] * 4, abs=1e-3)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_engines_record_the_likeliest_tokens_of_what_they_draw_from(path):
    model, kinds = tiny.model(), [(3, None), (0, None), (4, Truncation(2)), (999, None)]
    requests = [Request([4, 5, 6], [0, 1], 6, 0.7, truncation=rule, top_logprobs=k) for k, rule in kinds]
    three, none, two, every = generate(tiny.engine(model, speed={"path": path}), requests)
    assert [dataclasses.replace(sample, top_logprobs=None) for sample in three] == none
    for samples, kept, count in [(three, None, 3), (two, 2, 2), (every, None, len(tiny.VOCABULARY))]:
        for sample in samples:
            logits = model(torch.tensor([[4, 5, 6, *sample.token_ids]])).logits[0, 2:-1] / 0.7
            for row, top in zip(logits, sample.top_logprobs, strict=True):
                values, ids = row.topk(count)
                expected = dict(
                    zip(ids.tolist(), (values - (values if kept else row).logsumexp(0)).tolist(), strict=True)
                )
                assert dict(top) == pytest.approx(expected, abs=1e-4)


def plain_loss(model, sample, c, per_completion):
    """With the whole of q written out: its record, and the rest as p rescaled."""
    ids = sample.prompt_ids + sample.token_ids
    logits = model(torch.tensor([ids])).logits[0, len(sample.prompt_ids) - 1 : -1] / sample.temperature
    rows = logits.log_softmax(-1)
    ratios = (rows[range(len(rows)), sample.token_ids].detach() - torch.tensor(sample.old_logprobs)).exp()
    loss, mean_ratio = 0, ratios.log().mean().exp()
    for logp, token, ratio, top in zip(rows, sample.token_ids, ratios, sample.top_logprobs, strict=True):
        p, places, recorded = (
            logp.detach().exp(),
            list(dict(top)),
            torch.tensor(list(dict(top).values())).exp(),
        )
        q = p * (1 - recorded.sum()) / (1 - p[places].sum())
        q[places] = recorded
        own, others = (mean_ratio, mean_ratio) if per_completion else (ratio, p / q)
        loss = loss - sample.advantage * (c(own) * logp[token] - (q * c(others) * logp).sum())
    return loss


@pytest.mark.parametrize(
    ("algorithm", "c", "dtype"),
    [
        ({"name": "reinforce"}, torch.ones_like, "float32"),
        ({"name": "reinforce"}, torch.ones_like, "bfloat16"),
        ({"name": "trl-async"}, lambda r: r * (r >= 0.5) * (r <= 5), "float32"),
        ({"name": "cispo", "ratio": "sequence"}, lambda r: r.clamp(max=5), "float32"),
    ],
)
@pytest.mark.parametrize("path", ["auto", "plain"])
def test_the_learners_gradient_is_that_of_the_plain_sum(algorithm, c, dtype, path):
    sampler = tiny.engine(tiny.model(initializer_range=0.25))
    (drawn,) = generate(sampler, [Request([4, 5, 6], [0, 1, 2], 7, 0.9, top_logprobs=8)])
    samples = [
        TrainSample(
            [4, 5, 6], s.token_ids, s.logprobs, advantage, 1.0, temperature=0.9, top_logprobs=s.top_logprobs
        )
        for s, advantage in zip(drawn, [1.0, -0.5, 2.0], strict=True)
    ]
    plain, lesson = tiny.model(), TrainSample([3], [4, 9], weight=1, loss="nll")  # which has no record
    loss = sum(plain_loss(plain, sample, c, "ratio" in algorithm) for sample in samples)
    (loss - tiny.reference_logprobs(plain, [3], [4, 9]).sum()).backward()
    learner = tiny.learner(algorithm=algorithm | {"score_centering": 8}, dtype=dtype, speed={"path": path})
    learner.accumulate([*samples, lesson])
    found = {name: weight.grad for name, weight in learner.policy.parameters.items()}
    expected = {name: weight.grad for name, weight in plain.named_parameters()}
    assert relative_error(found, expected) < (1e-5 if dtype == "float32" else 0.03)


class Game:
    def reset(self, seed):
        return "go", {}

    def step(self, action):
        return "on", float(action < "h"), False, False, {}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rollout.top_k": 3},
        {"gym": Game, "reward": None, "rollout": {"max_tokens": 99, "turn_tokens": 3, "max_turns": 2}},
    ],
    ids=["plain", "truncated", "turns"],
)
def test_it_changes_only_stale_steps_and_a_rollout_file_keeps_the_record(settings, tmp_path, changes):
    settings |= {"steps": 2, "schedule": {"offline": True}, "optim": {"lr": 1e-2}}
    centred = {"name": "reinforce", "score_centering": 5}
    runs = [
        train(settings, **changes, algorithm=algorithm, output=str(tmp_path / name), **more)
        for name, algorithm, more in [
            ("centred", centred, {}),
            ("replayed", centred, {"data.rollouts": str(tmp_path / "centred")}),
            ("uncentred", "reinforce", {}),
        ]
    ]
    found, replayed, uncentred = ([row["grad_norm"] for row in run.metrics] for run in runs)
    assert found == pytest.approx(replayed, rel=1e-5) and found[0] == pytest.approx(uncentred[0], rel=1e-4)
    assert found[1] != pytest.approx(uncentred[1], rel=1e-3)
    assert {row["format_version"] for row in runs[0].rollouts()} == {6}
    with pytest.raises(InputError, match=r"line 1 does not record .* algorithm.score_centering=0"):
        train(settings, **changes, algorithm=centred, **{"data.rollouts": str(runs[2].path)})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([[[3, 0.5]]], "pairs"),
        ([[[3, -1], [3, -2]]], "pairs"),
        ([[3, -1]], "pairs"),
        ([[[3, -1]]] * 2, "pairs"),
        ([[[999, -1]]], "another tokenizer"),
    ],
)
def test_a_bad_record_is_refused(settings, tmp_path, record, message):
    row = {"format_version": 5, "step": 0, "group": 0, "prompt": "a", "completion": "0", "reward": 1}
    (tmp_path / "bad.jsonl").write_text(json.dumps(row | {"token_ids": [3], "likeliest": record}))
    with pytest.raises(InputError, match=f"bad.jsonl line 1: .*{message}"):
        train(settings, **{"data.rollouts": str(tmp_path / "bad.jsonl")})
