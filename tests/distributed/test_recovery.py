"""What the driver does when learners fail in ways that real ones cannot be made to on demand."""

import pytest
import tiny
import torch
from runs_support import assert_close_runs, train

from offbeat.config import load_config
from offbeat.distributed.learners import lost_to
from offbeat.errors import LearnerLost, RunError
from offbeat.learner import Learner
from offbeat.trainer import check as checking


def test_out_of_memory_resumes_with_half_the_micro_batch(settings, tmp_path, monkeypatch, caplog):
    settings["optim"]["micro_batch_tokens"] = 120
    unbroken, step = train(settings, output=tmp_path / "unbroken"), Learner.step

    def short_of_memory(self, targets, index):
        if index >= 2 and self.max_tokens > 30:
            raise lost_to(torch.OutOfMemoryError(), self.max_tokens)
        return step(self, targets, index)

    monkeypatch.setattr(Learner, "step", short_of_memory)
    assert_close_runs(train(settings), unbroken)
    assert "halving the micro-batch to 30 tokens. Resuming from step 2" in caplog.text


def test_a_fault_that_comes_back_stops_the_run_with_its_cause(settings, monkeypatch):
    def broken(self, targets, index):
        raise lost_to(RuntimeError("Traceback\n  ...\nNCCL error: unhandled system error"), 100)

    monkeypatch.setattr(Learner, "step", broken)
    with pytest.raises(
        RunError, match=r"unhandled system error\. `offbeat resume .*` tries again from step 0"
    ) as e:
        train(settings)
    assert not isinstance(e.value, LearnerLost)


def test_check_estimates_a_learners_share(settings):
    alone, shared = (
        checking.check(load_config(settings, {"model": tiny.SMOL, "cluster": cluster}))
        for cluster in (None, {"learners": 4})
    )
    assert shared["memory"]["optimiser"] == alone["memory"]["optimiser"] / 4
    assert "on each learner" in checking.describe(shared) and "on each learner" not in checking.describe(
        alone
    )
