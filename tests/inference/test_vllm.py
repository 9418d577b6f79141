import importlib.util
import sys

import pytest
import tiny
import vllm_stand_in
from runs_support import train

import offbeat
from offbeat.errors import InputError

INSTALLED = importlib.util.find_spec("vllm") is not None


@pytest.fixture
def settings(settings):
    settings["rollout"] |= {"engine": "vllm", "temperature": 0.7}
    return settings | {"optim": {"lr": 1e-2}}


@pytest.mark.parametrize("lora", [None, {"rank": 2, "targets": ["q_proj", "down_proj"]}])
def test_log_probs_follow_the_weights_at_the_sampling_temperature(settings, monkeypatch, lora):
    monkeypatch.setitem(sys.modules, "vllm", vllm_stand_in)
    run = train(settings, lora=lora, data={"holdout": 0.2})
    assert all(row["sampler_gap"] < 1e-5 for row in run.metrics) and run.metrics[-1]["kl"] > 1e-4
    rows = list(run.rollouts())
    assert all(row["truncated"] == (row["token_ids"][-1] != tiny.END) for row in rows)
    assert len({tuple(row["token_ids"]) for row in rows}) > len(rows) // 2
    assert offbeat.evaluate(run)["eval/holdout/reward"] == run.evals[-1]["eval/holdout/reward"]


@pytest.mark.skipif(INSTALLED, reason="vLLM is installed")
def test_without_the_extra_the_message_names_it(settings):
    with pytest.raises(InputError, match=r"pip install 'offbeat\[vllm\]'"):
        train(settings)


@pytest.mark.skipif(not INSTALLED, reason="needs vLLM and a GPU: make test-vllm")
def test_a_real_vllm_agrees_with_the_learner_after_updates(settings):
    run = train(settings, model=tiny.SMOL, device="cuda", dtype="bfloat16", optim={"lr": 1e-4})
    assert run.metrics[-1]["kl"] > 0.01, "the weights must move for the gap to show anything"
    assert all(row["sampler_gap"] < 0.05 for row in run.metrics)
