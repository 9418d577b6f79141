"""However a user's code ends the process, the steps so far are saved."""

import asyncio

import pytest

import offbeat
from offbeat.errors import RunError

pytestmark = pytest.mark.usefixtures("fakes")


@pytest.mark.parametrize(
    ("error", "seen", "status"),
    [
        (SystemExit(3), SystemExit, "interrupted"),
        (KeyboardInterrupt(), KeyboardInterrupt, "interrupted"),
        (asyncio.CancelledError(), RunError, "failed"),
    ],
)
def test_a_callback_that_exits_loses_no_step(settings, error, seen, status):
    class Leaves:
        def on_step(self, metrics):
            if metrics["step"] == 1:
                raise error

    with pytest.raises(seen) as raised:
        offbeat.train(settings, callbacks=Leaves())
    run = offbeat.Run(settings["output"])
    assert run.status == status and (run.path / "checkpoints/step-000002").is_dir()
    assert seen is not SystemExit or raised.value.code == 3


def test_an_advantage_that_exits_loses_no_step(settings):
    calls = iter([False] * 4 + [True])  # a trial, and three groups a step

    def advantage(rewards):
        if next(calls):
            raise SystemExit
        return rewards - rewards.mean()

    with pytest.raises(ValueError, match=r"algorithm\.advantage failed with SystemExit"):
        offbeat.train(settings, algorithm={"advantage": advantage})
    assert (offbeat.Run(settings["output"]).path / "checkpoints/step-000001").is_dir()
