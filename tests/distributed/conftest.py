import contextlib
import ipaddress
import time

import psutil
import pytest

from offbeat.trainer.progress import Progress

# As a reward built on math-verify does. It raises on any thread but the main one.
ALARM = """
import signal

def sets_an_alarm(completions):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return [0.0] * len(completions)
"""


def descendants():
    return {p for p in psutil.Process().children(recursive=True) if _alive(p)}


def _alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Watch(Progress):
    """Notes every process and socket that a run has at each step, and can act there."""

    def __init__(self):
        super().__init__()
        self.before, self.seen, self.addresses, self.actions = descendants(), set(), set(), {}

    def on_step(self, metrics):
        for process in descendants() - self.before:
            self.seen.add(process)
            with contextlib.suppress(psutil.NoSuchProcess):
                self.addresses |= {
                    end.ip for s in process.net_connections() for end in (s.laddr, s.raddr) if end
                }
        self.actions.pop(metrics["step"], lambda: None)()

    def workers(self, kind):
        found = []
        for process in descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * (kind in " ".join(process.cmdline()))
        return found

    def assert_only_loopback(self):
        addresses = {ipaddress.ip_address(address.removeprefix("::ffff:")) for address in self.addresses}
        assert addresses and all(address.is_loopback for address in addresses), addresses

    def assert_nothing_left(self):
        deadline = time.monotonic() + 20
        while (left := [p for p in self.seen if _alive(p)]) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert self.seen and not [process.cmdline() for process in left]


@pytest.fixture
def watch():
    return Watch()


@pytest.fixture
def settings(settings, tmp_path):
    (tmp_path / "alarm.py").write_text(ALARM)
    settings["reward"] = [settings["reward"], f"{tmp_path / 'alarm.py'}:sets_an_alarm"]
    settings["data"]["holdout"] = 0.2
    # Adam turns the rounding in a gradient near 0 into a good part of a step, so runs drift apart in proportion
    # to the rate. At this one, weights that are a step out of date still show a hundred times over.
    settings["optim"]["lr"] = 5e-5
    return settings | {"steps": 4, "eval": {"every": 2}, "checkpoint": {"every": 1, "keep": 9}}
