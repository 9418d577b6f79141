"""An agent trains on hosts that share no folder, while they fail. Run this with `make test-cluster`.

The sampler and each of two learners have a host to themselves, and one host is spare. With its default
settings, Ray takes about a minute to notice that a host is gone. The cut link has a more patient head.
"""

import contextlib
import json
import os
import threading
import time

import hosts
import pytest
import ray
import tiny
import transformers
from runs_support import assert_close_runs, relative_error, train, weights

from offbeat.distributed.workers import Worker, WorkerGroup

CALLS = [
    f'<tool_call>{{"name": "look_up", "arguments": {{"key": "{key}"}}}}</tool_call>' for key in "abcdefghijkl"
]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
TASK = '''
def look_up(key: str) -> str:
    """Find a code.

    Args:
        key: A letter.
    """
    return str(ord(key))


def even_length(completions, **columns):
    return [float(len(str(messages)) % 2) for messages in completions]
'''
CLUSTER = {"address": hosts.ADDRESS, "samplers": 1, "learners": 2}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """Each call is a single token, so that a random model makes many."""
    folder, tokenizer = tmp_path_factory.mktemp("task"), tiny.tokenizer()
    tokenizer.add_tokens(CALLS)
    tokenizer.chat_template = TEMPLATE
    for part in (tokenizer, tiny.model(vocab_size=len(tokenizer), max_position_embeddings=2048)):
        part.save_pretrained(folder / "model")
    (folder / "task.py").write_text(TASK)
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": f"find {n}"}) + "\n" for n in range(8)))
    return {
        "model": str(folder / "model"),
        "data": {"train": str(folder / "train.jsonl")},
        "tools": [f"{folder / 'task.py'}:look_up"],
        "reward": f"{folder / 'task.py'}:even_length",
        "rollout": {"prompts": 2, "group_size": 4, "max_tokens": 200, "turn_tokens": 5, "max_turns": 4},
        "schedule": {"sync_offset": 1},  # so that every failure finds episodes under way
        "optim": {"lr": 5e-5},
        "checkpoint": {"every": 2, "keep": 9},
        "device": "cpu",
        "dtype": "float32",
        "steps": 6,
    }


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with hosts.started(tmp_path_factory.getbasetemp()) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def unbroken(task, tmp_path_factory):
    run = train(task, output=tmp_path_factory.mktemp("unbroken") / "run")
    assert all(row["turns"] > 1 and row["tools/calls"] > 0 for row in run.metrics)
    assert any(row["grad_norm"] for row in run.metrics)
    return run


@pytest.fixture
def survives(network, task, unbroken, watch, tmp_path):
    def train_with(actions):
        network.fill_up_to(4)
        watch.actions = actions
        run = train(task, watch, cluster=CLUSTER, output=tmp_path / "run")
        assert not actions
        assert_close_runs(run, unbroken)
        saved = transformers.AutoModelForCausalLM.from_pretrained(run.path / "model")
        assert relative_error(saved.state_dict(), weights(run)) == 0
        assert not any(network.packets_for_elsewhere())

    return train_with


def actor(name):
    actors = ray._private.state.actors().values()
    (found,) = (
        one for one in actors if one["State"] == "ALIVE" and one["Name"].startswith(f"offbeat-{name}")
    )
    return found


@pytest.fixture
def host_of(network):
    return lambda name: network.hosts[actor(name)["Address"]["IPAddress"]]


def test_a_cut_link_and_a_broken_broadcast(survives, host_of, caplog):
    def cut_for_30_seconds():
        cut = host_of("sampler"), host_of("learner-1")
        for host in cut:
            host.cut()
            threading.Timer(30, host.mend).start()
        times.append(time.monotonic())

    def die_in_the_next_broadcast():
        times.append(time.monotonic())

        def sabotage(worker):
            worker.engines["policy"].load_weights = lambda _: os._exit(1)

        ray.get(ray.get_actor(actor("sampler")["Name"]).__ray_call__.remote(sabotage))

    times = []
    survives({0: cut_for_30_seconds, 2: die_in_the_next_broadcast})
    assert times[1] - times[0] > 30
    assert "Sending the weights broke off" in caplog.text and "Sampler 0 was lost" in caplog.text


def test_a_samplers_host_dies(survives, host_of, caplog):
    survives({2: lambda: host_of("sampler").kill()})
    assert "Sampler 0 was lost" in caplog.text and "Resuming" not in caplog.text


def test_a_learners_host_dies(survives, host_of, caplog):
    survives({2: lambda: host_of("learner-1").kill()})
    assert "Resuming from step 2" in caplog.text


def test_samplers_span_and_share_the_gpus_that_ray_hands_out(network):
    network.fill_up_to(sum(host.process.poll() is None for host in network.hosts.values()) + 1, gpus=4)
    with (
        ray.init(hosts.ADDRESS, log_to_driver=False),
        contextlib.closing(WorkerGroup({"CPU": 1, "GPU": 1})) as group,
    ):
        learners = group.start(Worker, "learner", 2, together=2)
        workers = [
            *learners,
            group.start_beside(Worker, "sampler", learners),
            *group.start(Worker, "wide", slots=2),
        ]
        first, second, beside, wide = (seen.split(",") for seen in group.ask_all(workers, "visible_gpus"))
    assert beside == first + second and sorted(beside + wide) == ["0", "1", "2", "3"]
