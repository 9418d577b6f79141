"""These tests fail when Ray changes the private parts that keep it on loopback. None of them starts Ray."""

import inspect
import ipaddress
import os
import re
from pathlib import Path

import pytest
import ray
from ray._private import node, ray_constants, services

from offbeat.distributed.session import loopback_only

RAY = Path(ray.__file__).parent
# Every mention, in Ray's Python source, of the names that lead to the outward address or to a metadata probe.
MENTIONS = {
    "ENABLE_RAY_CLUSTER": {
        "_private/ray_constants.py": 1,
        "_private/services.py": 1,
        "scripts/scripts.py": 2,
    },
    "start_api_server": {"_private/node.py": 3, "_private/services.py": 1},
    "get_cluster_config_to_report": {
        "_common/usage/usage_lib.py": 2,
        "dashboard/modules/usage_stats/usage_stats_head.py": 1,
    },
    "get_cloud_from_metadata_requests": {
        "_common/usage/usage_lib.py": 3,
        "autoscaler/_private/_azure/node_provider.py": 2,
    },
}


def test_ray_uses_its_private_names_only_where_we_know():
    found = {name: {} for name in MENTIONS}
    for file in RAY.rglob("*.py"):
        source = file.read_text(encoding="utf-8", errors="replace")
        for name in filter(source.__contains__, MENTIONS):
            if count := len(re.findall(rf"\b{name}\b", re.sub("#.*", "", source))):
                found[name][file.relative_to(RAY).as_posix()] = count
    assert found == MENTIONS, "Read how this Ray uses them, and check that loopback_only still holds it."


def test_a_head_starts_its_api_server_through_the_method_that_we_replace(monkeypatch):
    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
    assert "services.start_api_server(" in inspect.getsource(node.Node.start_api_server)
    monkeypatch.setattr(services, "start_api_server", lambda *_, **__: pytest.fail("the server would start"))
    with loopback_only():
        node.Node.start_api_server(None, include_dashboard=False, raise_on_failure=False)


def test_ray_takes_a_loopback_address(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(
        services, "node_ip_address_from_perspective", lambda *_: pytest.fail("looked outward")
    )
    with loopback_only():
        assert os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == "0"
        assert os.environ[ray_constants.RAY_WORKER_NICENESS] == "0"
        for address in (ray.util.get_node_ip_address(), services.resolve_ip_for_localhost("127.0.0.1")):
            assert ipaddress.ip_address(address).is_loopback


def test_everything_is_put_back_after_an_error(monkeypatch):
    def state():
        return dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    before = state()
    with pytest.raises(KeyError), loopback_only():
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        raise KeyError
    assert state() == before
