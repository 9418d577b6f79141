"""Two Ray nodes on loopback, neither of which can see the driver's files."""

import contextlib
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import ray
import tiny
import transformers
from runs_support import assert_close_runs, relative_error, train, weights

from offbeat.config import ModelSettings, SamplerSettings
from offbeat.distributed import placement
from offbeat.distributed.engines import RemoteSampler
from offbeat.distributed.pool import EnginePool
from offbeat.distributed.session import loopback_only
from offbeat.distributed.workers import WorkerGroup
from offbeat.errors import InputError, RunError
from offbeat.inference import generate
from offbeat.samples import Request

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


@pytest.mark.slow_cluster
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
    saved = transformers.AutoModelForCausalLM.from_pretrained(run.path / "model")  # it came in pieces
    assert relative_error(saved.state_dict(), weights(run)) == 0
    watch.seen = set(workers)  # the user's own Ray must stay
    watch.assert_nothing_left()


def test_a_run_that_adapts_overlaps_and_equals_one_process(address, settings, tmp_path):
    settings |= {
        "algorithm": "trl-async",
        "schedule": {"sync_interval": "auto", "sync_offset": 1},
        "data.order": "signal",
        "rollout": {"prompts": 5, "group_size": 2, "max_tokens": 4},
        "optim": {"lr": 1e-5},
        "steps": 8,
    }
    run = train(settings, cluster={"address": address, "samplers": 1, "learners": 1})
    assert [row["staleness"] for row in run.metrics] == [0, 1, 1, 2, 1, 2, 3, 4]
    assert sum(row["prompts_skipped"] for row in run.metrics) > 0
    assert_close_runs(run, train(settings, output=tmp_path / "alone"))


def cached_blocks(actor):
    return actor.engines["policy"].scheduler.blocks.size


def test_turns_stay_with_their_cache_and_outlive_a_sampler(address, tmp_path):
    model = tiny.model(max_position_embeddings=8192)
    model.lm_head.weight.data[tiny.END] = 0  # never the likeliest, so a greedy answer goes on and on
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    config, alone = tiny.config(model=str(tmp_path), cluster={"samplers": 2}), tiny.engine(model)

    def run_until(*keys):
        finished = {}
        while not finished.keys() >= set(keys):
            finished |= engine.step()
        return finished

    def blocks():
        return ray.get([worker.__ray_call__.remote(cached_blocks) for worker in pool.workers])

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with ray.init(address, log_to_driver=False), contextlib.closing(WorkerGroup({"CPU": 1})) as group:
        roles = {"policy": (ModelSettings.of(config), SamplerSettings.of(config))}
        idle = SimpleNamespace(wait_until_idle=lambda: None, model=roles["policy"][0])  # it sends no weights
        pool = EnginePool(group, config.cluster, roles, idle)
        group.results(pool.load(pool.workers))
        engine, prompt = RemoteSampler(pool, "policy", lambda _: None), list(range(3, 40)) * 3
        turns = [Request(prompt + [4] * turn, [turn], 6, 1.0, cache_key=7) for turn in range(4)]
        expected = [group[0].token_ids for group in generate(alone, turns)]
        assert [group[0].token_ids for group in generate(engine, turns)] == expected
        held = blocks()
        assert held[0] > 3 and held[1] <= 1  # all on one worker, and still there
        engine.sleep()
        assert max(blocks()) <= 1

        engine.add(0, Request([5, 6, 7], [0], 8000, 0.0, cache_key=7))
        while not engine.drawn(0):
            assert not engine.step()
        engine.add(1, turns[1])  # joins the long one, and comes back without it
        assert list(run_until(1)) == [1]
        engine.abort(0)
        engine.add(0, turns[0])
        ray.kill(pool.workers[0])
        engine.add(2, turns[2])
        assert {key: group[0].token_ids for key, group in run_until(0, 2).items()} == {
            key: expected[key] for key in (0, 2)
        }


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
