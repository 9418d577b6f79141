"""Join the user's Ray cluster, or start a private one that stays on loopback and contacts nothing."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
import torch
from ray._private import node, ray_constants

from offbeat.config import Config
from offbeat.distributed.placement import local_cpus
from offbeat.errors import InputError

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray swaps 127.0.0.1 for the outward address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's usual 15, any other program on the machine starves the run
}


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """For this process, and for the Ray processes that it starts."""
    with (
        patch.dict(os.environ, _PRIVATE),
        # Ray read that first variable when it was imported.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, this server probes cloud metadata addresses.
        patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


@contextlib.contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[str]:
    """Gives its address."""
    with contextlib.ExitStack() as running:
        with loopback_only():
            context = running.enter_context(
                _session(address="local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False)
            )
        yield context.address_info["gcs_address"]


@contextlib.contextmanager
def connected(config: Config) -> Iterator[None]:
    assert config.cluster is not None
    address = config.cluster.address
    session: contextlib.AbstractContextManager[Any]
    if ray.is_initialized():
        if address == "local":
            raise InputError("cluster.address is local, but this process already uses Ray. Set it to auto.")
        session = contextlib.nullcontext()
    elif address == "local":
        session = private_ray(local_cpus(config) * config.cluster.workers, torch.cuda.device_count())
    else:
        _check_reachable(address)
        session = _session(address=address)
    with session:
        yield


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


def _check_reachable(address: str) -> None:
    """Ray would go on trying for many minutes."""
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
