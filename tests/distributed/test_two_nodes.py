"""Two Ray nodes on loopback, neither of which can see the driver's files."""

import shutil
import subprocess
import sys

import pytest
import ray
import tiny
from runs_support import assert_close_runs, train

from offbeat.distributed import placement
from offbeat.distributed.session import loopback_only
from offbeat.errors import InputError, RunError

HEAD = """
import sys
from offbeat.distributed.session import private_ray

with private_ray(cpus=2, gpus=0) as address:
    print(address, flush=True)
    sys.stdin.read()
"""
# `ray start` refuses to join a cluster while Ray is held to loopback.
SECOND = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = {"min_worker_port": 0, "max_worker_port": 0}
Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=2, num_gpus=0, **ports), head=False)
print("joined", flush=True)
sys.stdin.read()
"""
BAND = "def band(ratio, advantage, width):\n    return (ratio - 1).abs() <= width\n"


def blind_to(folder):
    """A command prefix that covers the folder with an empty one."""
    cover = 'mount -t tmpfs none "$0" && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", cover, str(folder)]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    hidden = blind_to(tmp_path_factory.getbasetemp())
    if not shutil.which("unshare") or subprocess.run([*hidden, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with loopback_only(), subprocess.Popen([*hidden, sys.executable, "-c", HEAD], **pipes) as head:
        address = head.stdout.readline().strip()
        with subprocess.Popen([*hidden, sys.executable, "-c", SECOND, address], **pipes) as second:
            assert second.stdout.readline() == "joined\n"
            yield address


def test_a_stale_run_with_mel_finishes_and_equals_one_process(address, settings, watch, tmp_path):
    (tmp_path / "mine.py").write_text(BAND)
    settings |= {
        "algorithm": {"name": "reinforce", "mask": f"{tmp_path / 'mine.py'}:band", "options": {"width": 0.3}},
        "schedule": {"sync_interval": 2, "sync_offset": 1},
        "mel": {"max_tokens": 5, "analyst": tiny.save(tmp_path / "analyst", "gpt2")},
        "steps": 6,
    }
    nodes, workers = set(), []
    watch.actions[1] = lambda: workers.extend(watch.workers("EngineWorker") + watch.workers("LearnerWorker"))
    watch.actions[0] = lambda: nodes.update(
        actor["Address"]["NodeID"]
        for actor in ray._private.state.actors().values()
        if actor["State"] == "ALIVE"
    )
    run = train(settings, watch, cluster={"address": address, "samplers": 2, "learners": 2})
    assert len(nodes) == 2 and [row["staleness"] for row in run.metrics] == [0, 1, 2, 1, 2, 1]
    assert_close_runs(run, train(settings, output=tmp_path / "alone"))
    assert len(workers) == 4
    watch.seen = set(workers)  # the user's own Ray must stay
    watch.assert_nothing_left()


def test_more_workers_than_there_is_room_for_fail_fast(address, settings, monkeypatch):
    with pytest.raises(InputError, match="asks for 5 workers with 1 CPU each, and there is room for 4"):
        train(settings, cluster={"address": address, "samplers": 3, "learners": 2})
    with pytest.raises(InputError, match="3 CPU each, and there is room for 0"):
        train(settings, cluster={"address": address, "cpus": 3})
    with pytest.raises(InputError, match="2 workers with 1 CPU and 1 GPU each, and there is room for 0"):
        train(settings, cluster={"address": address}, device="cuda")

    monkeypatch.setattr(placement, "PATIENCE", 2)
    with ray.init(address, log_to_driver=False):
        placement.reserve({"CPU": 1}, 4)  # another job
        with pytest.raises(RunError, match="still has no room"):
            train(settings, cluster={"address": address})
