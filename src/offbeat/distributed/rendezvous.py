"""Lets workers find each other, for FSDP's process group and for broadcasts."""

import datetime
import os
from typing import TypeAlias

import psutil
import ray
import torch
from torch import distributed

# Loading waits in no collective, but a slow disk can hold one learner up for long. Ray notices dead ones sooner.
TIMEOUT = datetime.timedelta(hours=1)
_CONNECTING = datetime.timedelta(minutes=2)  # among workers that are all ready

Place: TypeAlias = str | tuple[str, int]  # on one machine a file, so that no port is opened to others


def host_store(file: str | None) -> tuple[distributed.Store, Place]:
    """Open the store where workers meet, and say where it is."""
    if file:
        return join_store(file), file
    address = _use_rays_network()
    store = distributed.TCPStore(address, 0, is_master=True, timeout=_CONNECTING, wait_for_workers=False)
    return store, (address, store.port)


def join_store(place: Place) -> distributed.Store:
    if isinstance(place, str):
        loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
        return distributed.FileStore(place, -1)
    _use_rays_network()
    return distributed.TCPStore(*place, timeout=_CONNECTING)


def _use_rays_network() -> str:
    """Point gloo at this node's Ray address. It would take the host name's, which is often a loopback one."""
    address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return address


def join_learners(store: distributed.Store, rank: int, count: int, device: str) -> None:
    """Join FSDP's process group. Ray shows each learner only its own GPU."""
    store.set_timeout(TIMEOUT)
    distributed.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=store,
        rank=rank,
        world_size=count,
        timeout=TIMEOUT,
        device_id=torch.device("cuda", 0) if device == "cuda" else None,
    )
