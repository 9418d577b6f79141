"""What the driver does when a real Ray worker fails in the middle of a step."""

import os

import pytest
import tiny
from runs_support import assert_close_runs, train

from offbeat.commands import check as checking
from offbeat.config import load_config
from offbeat.errors import LearnerLost, RunError
from offbeat.trainer import launch, lifecycle

# A mask is the one piece of a user's code that runs inside a learner, so it can bring a fault in with it.
FAULT = """
import os
from offbeat.learner import LocalLearner as Learner

def faulty(ratio, advantage):
    if os.getpid() != {driver} and not hasattr(Learner, "sound"):
        def forward_backward(self, samples, loss):
            index = int(max(t for name, t in self.optimiser.state.items() if name.endswith("/step")))
            {fault}
            return self.sound(samples, loss)

        Learner.sound, Learner.forward_backward = Learner.forward_backward, forward_backward
    return ratio > 0
"""


def with_fault(settings, folder, fault):
    (folder / "fault.py").write_text(FAULT.format(driver=os.getpid(), fault=fault))
    return settings | {"algorithm": {"name": "reinforce", "mask": f"{folder / 'fault.py'}:faulty"}}


@pytest.mark.slow_cluster
def test_out_of_memory_resumes_with_half_the_micro_batch(settings, watch, tmp_path, caplog):
    settings["optim"]["micro_batch_tokens"] = 120
    settings = with_fault(settings, tmp_path, "if index >= 2 and self.max_tokens > 60: raise MemoryError")
    assert_close_runs(train(settings, watch, cluster={}), train(settings, output=tmp_path / "unbroken"))
    assert "halving the micro-batch to 60 tokens. Resuming from step 2" in caplog.text
    watch.assert_nothing_left()


def test_lost_workers_change_nothing_and_a_fault_past_its_restarts_stops_the_run_with_its_cause(
    settings, watch, tmp_path, monkeypatch, caplog
):
    """Sampling and learning overlap, so each blow lands with a batch on its way. One run takes all three."""
    settings |= {"schedule": {"sync_offset": 1}, "steps": 5}
    settings = with_fault(settings, tmp_path, 'if index == 4: raise RuntimeError("NCCL error: unhandled")')
    watch.actions = {
        0: lambda: watch.workers("EngineWorker")[0].kill(),
        2: lambda: watch.workers("LearnerWorker")[0].kill(),
        3: lambda: monkeypatch.setattr(lifecycle, "_RESTARTS", 0),  # each takes many seconds
    }
    with pytest.raises(RunError, match=r"unhandled\. `offbeat resume .*` tries again from step 4") as error:
        train(settings, watch, cluster={})
    assert not isinstance(error.value, LearnerLost)
    assert "Sampler 0 was lost" in caplog.text and "Resuming from step 2" in caplog.text
    watch.assert_nothing_left()
    run = launch.resume(settings["output"], {"cluster": None})
    assert_close_runs(run, train(settings, output=tmp_path / "unbroken"))


def test_check_estimates_a_learners_share(settings):
    alone, shared, beside = (
        checking.check(load_config(settings, {"model": tiny.SMOL, "cluster": cluster}))
        for cluster in (None, {"learners": 4}, {"learners": 4, "colocate": True})
    )
    assert shared["memory"]["optimiser"] == alone["memory"]["optimiser"] / 4
    extra = beside["memory"]["total"] - shared["memory"]["total"]
    assert extra == pytest.approx(alone["memory"]["weights"])  # a whole model, in fp32 here
    assert "on each learner" in checking.describe(shared) and "on each learner" not in checking.describe(
        alone
    )
