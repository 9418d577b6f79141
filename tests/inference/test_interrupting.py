"""A request that is taken out of an engine, and goes on as a new one."""

import dataclasses
import threading

import pytest
import tiny
import torch

from offbeat.envs import Generate
from offbeat.envs.overlapping import OverlappingRunner
from offbeat.inference import generate
from offbeat.samples import Request, Truncation


@pytest.fixture
def endless(monkeypatch):
    monkeypatch.setattr("offbeat.models.architectures.end_tokens", lambda *_: frozenset())


def ask(request, **watch):
    return (yield Generate(request, **watch))


@pytest.mark.usefixtures("endless")
@pytest.mark.parametrize("path", ["auto", "plain"])
def test_the_rest_of_a_completion_has_its_own_draws_and_sees_a_stop_text_that_began_before(path):
    engine, request = tiny.engine(tiny.model(), speed={"path": path}), Request([4, 5], [1], 12, 1.0)
    ((free,),) = generate(engine, [request])
    request = dataclasses.replace(request, stop=(tiny.tokenizer().decode(free.token_ids[3:6]),))
    ((rest,),) = generate(engine, [request.after(1, free.token_ids[:5])])
    assert rest.token_ids == free.token_ids[5:6] and not rest.truncated and len(free.token_ids) > 6


def test_a_request_that_is_interrupted_at_every_step_gives_the_same_samples():
    request = Request([4] * 40, list(range(6)), 12, 1.0, truncation=Truncation(5), top_logprobs=2)
    (expected,) = generate(engine := tiny.engine(tiny.model()), [request])
    longest = max(request.seeds, key=lambda seed: len(expected[seed].token_ids))
    runner, found, heard = OverlappingRunner({"policy": engine}, None, repeats=False), [], []
    runner.start(ask(request), found.append)
    streamed = dataclasses.replace(request, seeds=[longest])
    runner.start(ask(streamed, cancelled=threading.Event(), on_drawn=heard.append))
    while not found:
        runner.poll()
        runner.interrupt()
        runner.version += 1
    runner.finish(until=lambda: True)
    for one, whole in zip(found[0], expected, strict=True):
        assert (one.token_ids, one.candidates, one.truncated) == (
            whole.token_ids,
            whole.candidates,
            whole.truncated,
        )
        assert one.logprobs == pytest.approx(whole.logprobs, abs=1e-5)
        assert one.versions == list(range(len(one.top_logprobs))) and len(one.versions) == len(one.token_ids)
    ids = expected[longest].token_ids
    assert heard[-1] == ids[:-1] and len(ids) > 2


@pytest.mark.usefixtures("endless")
def test_a_twin_that_comes_after_new_weights_takes_no_token_from_the_old_ones():
    """It has the same seed, so under one version it would simply join the first."""
    engine, new = tiny.engine(tiny.model()), tiny.model(initializer_range=0.3)
    runner, found = OverlappingRunner({"policy": engine}, None, repeats=False), []
    request = Request([4] * 40, [1], 8, 1.0)
    runner.start(ask(request), found.extend)
    for _ in range(3):
        runner.poll()
    runner.interrupt()
    engine.load_weights(new.state_dict().items())
    runner.version = 1
    runner.poll()
    runner.start(ask(request), found.extend)
    runner.finish(until=lambda: len(found) == 2)
    assert sorted(one.versions.count(0) for one in found) == [0, 3]
    for one in found:
        with torch.no_grad():
            old, now = (
                tiny.reference_logprobs(model, request.prompt_ids, one.token_ids)
                for model in (tiny.model(), new)
            )
        expected = torch.where(torch.tensor(one.versions) == 0, old, now)
        assert one.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
