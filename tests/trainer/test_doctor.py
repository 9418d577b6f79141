import functools
import json

import pytest
import torch

from offbeat.cli.parsing import run_command
from offbeat.commands.doctor import checks as doctor
from offbeat.commands.doctor import timing
from offbeat.errors import RunError
from offbeat.inference.engine import PagedEngine
from offbeat.learner import LocalLearner


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(doctor, "_SHAPE", doctor._SHAPE | {"hidden_size": 96, "intermediate_size": 64})


def test_every_check_passes_here(capsys):
    run_command(["doctor", "--json"])
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert len(checks) >= 8 and all(one.keys() == {"name", "ok", "detail"} and one["ok"] for one in checks)


def test_a_fault_that_the_start_up_check_cannot_see_fails_its_row_alone(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "has_bfloat16", lambda _: False)
    monkeypatch.setattr(
        doctor, "_CASES", {k: v for k, v in doctor._CASES.items() if "cache" in k or k == "sampling"}
    )
    monkeypatch.setattr(PagedEngine, "load_weights", lambda self, weights: self.model.load_weights(weights))
    with pytest.raises(RunError, match=r"failed: full cache, new weights, float32\. "):
        run_command(["doctor"])
    assert capsys.readouterr().out.count("FAILED") == 1


def test_a_resume_that_forgets_the_optimiser_is_found(monkeypatch):
    monkeypatch.setattr(LocalLearner, "load", functools.partialmethod(LocalLearner.load, only_weights=True))
    check = dict(doctor.checks_for(torch.device("cpu")))
    name = next(name for name in check if name.startswith("exact resume"))
    assert doctor.verdict_of(check[name]) == (False, "the resumed run differs from the unbroken one")


def test_the_timing_of_a_whole_step_at_a_tiny_size():
    sizes = {"layers": 1, "heads": 2, "head_size": 16, "inner": 32, "vocabulary": 64, "probe": 32}
    ok, detail = timing.whole_step(timing.Workload(2, 2, 4, 5, **sizes), torch.device("cpu"))
    assert ok and all(part in detail for part in ("plain transformers", "memory bound", "% of peak"))


def test_the_timed_model_has_the_weights_of_the_real_one():
    module = timing.Workload().module(torch.device("meta"), torch.bfloat16)
    assert sum(weight.numel() for weight in module.parameters()) == 1_543_714_304
