"""Runs examples/with_*.py for a step on a tiny model. `make test-examples` gives each its own environment."""

import runpy
import socket
import sys
from pathlib import Path

import pytest
from agents_support import save_caller

import offbeat

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["pydantic_ai", "langgraph", "verifiers", "openenv", "mcp"])
def test_the_example_trains_and_stays_on_this_machine(name, tmp_path, monkeypatch):
    runs, hosts, train, resolve = [], set(), offbeat.train, socket.getaddrinfo

    def only_loopback(host, *rest, **more):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            hosts.add(host)
            raise OSError(f"{host} is not this machine")
        return resolve(host, *rest, **more)

    def briefly(rollout=(), **settings):
        small = {
            "model": save_caller(tmp_path / "model"),
            "steps": 1,
            "dtype": "float32",
            "log": {"kl_share": 1},
        }
        rollout = dict(rollout) | {"prompts": 1, "group_size": 4, "turn_tokens": 8, "max_turns": 3}
        runs.append(train(**settings | small, rollout=rollout, output=str(tmp_path / "run")))

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr(offbeat, "train", briefly)
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"with_{name}.py"), run_name="__main__")
    [row] = runs[0].metrics
    assert (row["stop/error"], hosts) == (0, set()) and row["sampler_gap"] < 1e-4
    # A later turn continues its sequence, unless the framework has rewritten the history.
    assert row["turns"] == 1 if name == "verifiers" else row["turns"] > row["rows_per_episode"]
