"""A run joins the user's Ray cluster, or starts a private one that contacts nothing beyond this machine."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import ray
import torch
from ray._private import node, ray_constants

from offbeat.config.schema import Cluster
from offbeat.distributed.placement import local_cpus
from offbeat.errors import InputError

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray swaps 127.0.0.1 for the outward address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's usual 15, any other program on the machine starves the run
}
# No setting does these two jobs. tests/distributed/test_session.py fails if Ray changes either.
_RAY_INTERNALS = (
    # Ray read the first variable above when it was imported.
    (ray_constants, "ENABLE_RAY_CLUSTER", False),
    # Even with the dashboard and usage statistics off, this server probes cloud metadata addresses.
    (node.Node, "start_api_server", lambda *_, **__: None),
)


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Keeps Ray on this machine, both in this process and in the processes that it starts meanwhile."""
    with contextlib.ExitStack() as undo:
        for owner, name, value in _RAY_INTERNALS:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        undo.callback(_restore_environment, dict(os.environ))
        os.environ.update(_ENVIRONMENT)
        yield


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


@contextlib.contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[str]:
    """Starts a Ray that stays on this machine, and yields its address."""
    session = _session(address="local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False)
    with contextlib.ExitStack() as running:
        with loopback_only():
            context = running.enter_context(session)
        yield context.address_info["gcs_address"]


def connected(cluster: Cluster) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which this process is connected to the Ray that `cluster.address` names."""
    address = cluster.address
    if ray.is_initialized():
        if address == "local":
            raise InputError("cluster.address is local, but this process already uses Ray. Set it to auto.")
        return contextlib.nullcontext()
    if address == "local":
        return private_ray(local_cpus(cluster) * cluster.slots, torch.cuda.device_count())
    check_reachable(address)
    return _session(address=address)


@contextlib.contextmanager
def _session(**options: Any) -> Iterator[Any]:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            context = ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        except ConnectionError as error:
            raise InputError(_no_cluster(options["address"])) from error
        yield context
    finally:
        ray.shutdown()
        if threading.current_thread() is threading.main_thread():  # Ray leaves its own handler behind
            signal.signal(signal.SIGTERM, on_sigterm)


def check_reachable(address: str) -> None:
    """Raises InputError if nothing answers at the address, where Ray would keep trying for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise InputError(f"cluster.address is {address!r}, but must be local, auto or host:port.") from None
    except OSError as error:
        raise InputError(_no_cluster(address)) from error


def _no_cluster(address: str) -> str:
    return f"No Ray cluster answers at cluster.address={address}. Start one with `ray start --head`, or use local."
