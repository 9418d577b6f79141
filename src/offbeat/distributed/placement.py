"""These functions reserve room for workers, and fail where Ray itself would wait for ever."""

import os
from collections.abc import Mapping, Sequence

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from offbeat.config.schema import Cluster
from offbeat.errors import InputError, RunError

PATIENCE = 120  # seconds to wait for room that is in use, or for Ray to notice that a machine is gone


def local_cpus(cluster: Cluster) -> int:
    """Returns the CPUs for each local slot. It is at least one, so that a laptop can slowly try any config."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cluster.cpus or max(cores // cluster.slots, 1)


def worker_needs(cluster: Cluster, device: str, nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns the resources of one slot, after checking that the nodes have room for all workers."""
    on_gpus = device == "cuda" or (device == "auto" and any(node.get("GPU") for node in nodes))
    cpus = local_cpus(cluster) if cluster.address == "local" else cluster.cpus or 1
    needs = {"CPU": float(cpus)} | ({"GPU": 1.0} if on_gpus else {})
    rooms = [int(min(node.get(name, 0) // amount for name, amount in needs.items())) for node in nodes]
    if sum(rooms) < cluster.slots:
        span = cluster.tensor_parallel > 1 and not cluster.colocate
        raise InputError(
            f"cluster asks for {cluster.slots} {'slots' if span else 'workers'} with {_in_words(needs)} each, "
            f"and there is room for {sum(rooms)}. Lower cluster.samplers, cluster.learners or cluster.cpus, "
            "set cluster.colocate=true, or add machines."
        )
    wanted = cluster.learners // cluster.tensor_parallel if cluster.colocate else cluster.samplers
    if (found := sum(room // cluster.tensor_parallel for room in rooms)) < wanted:
        raise InputError(
            f"cluster.tensor_parallel={cluster.tensor_parallel} needs {wanted} sets of that many slots with "
            f"{_in_words(needs)}, each set on one machine, and there is room for {found}. Lower it."
        )
    return needs


def reserve(needs: dict[str, float], count: int) -> PlacementGroup:
    """Reserves room for `count` workers, on as few machines as will hold them."""
    group = placement_group([needs] * count, strategy="PACK")
    if not group.wait(PATIENCE):
        remove_placement_group(group)
        free = {name: ray.available_resources().get(name, 0) for name in needs}
        raise RunError(
            f"After {PATIENCE} s the cluster still has no room for {count} more workers with {_in_words(needs)} "
            f"each: {_in_words(free)} are free. Wait for other jobs to end, or ask for fewer workers."
        )
    return group


def _in_words(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
