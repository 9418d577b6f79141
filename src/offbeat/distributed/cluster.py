"""Starts a cluster's samplers and learners, and ends them afterwards."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ray

from offbeat.config import LearnerSettings, ModelSettings
from offbeat.config.schema import Cluster
from offbeat.distributed.engines import RemoteSampler
from offbeat.distributed.learners import RemoteLearner
from offbeat.distributed.placement import worker_needs
from offbeat.distributed.pool import EnginePool, Roles
from offbeat.distributed.session import connected
from offbeat.distributed.workers import WorkerGroup, last_line
from offbeat.errors import InputError, RunError
from offbeat.inference import Sampler
from offbeat.runs.stored_config import absolute


@contextlib.contextmanager
def start_cluster(
    cluster: Cluster,
    roles: Roles,
    settings: LearnerSettings,
    on_tokens: Callable[[int], None],
    check: Callable[[], None],
    scoring: Mapping[str, ModelSettings] | None = None,
) -> Iterator[tuple[dict[str, Sampler], RemoteLearner, dict[str, Any]]]:
    """Give a sampler for each role, the learner of the role "policy", and a description of the hardware.

    `scoring` has the frozen models, by role, that each learner holds whole.
    """
    with connected(cluster), tempfile.TemporaryDirectory(prefix="offbeat-") as scratch:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        needs = worker_needs(cluster, roles["policy"][0].device, nodes)
        device = "cuda" if "GPU" in needs else "cpu"

        def on_worker(model: ModelSettings) -> ModelSettings:  # a path must mean the same in its folder
            return dataclasses.replace(model, model=absolute(model.model), device=device)

        roles = {role: (on_worker(model), sampler) for role, (model, sampler) in roles.items()}
        with contextlib.closing(WorkerGroup(needs)) as group:
            learner = RemoteLearner(group, cluster, roles["policy"][0], check)
            meeting = str(Path(scratch, "meeting")) if cluster.address == "local" else None
            try:
                pool = EnginePool(group, cluster, roles, learner)
                # vLLM measures the GPU's free memory as it starts, so a learner there must have settled.
                loading = [] if cluster.colocate else pool.load(pool.workers)
                hardware = learner.start(settings, meeting)
                for role, model in (scoring or {}).items():
                    learner.add_frozen(role, on_worker(model))
                pool.tuned = all(group.results(loading or pool.load(pool.workers)))
            except (InputError, RunError):
                raise
            except Exception as error:
                raise RunError(f"A worker failed while loading the model: {last_line(error)}") from error
            hardware |= {"samplers": cluster.samplers, "learners": cluster.learners}
            samplers: dict[str, Sampler] = {role: RemoteSampler(pool, role, on_tokens) for role in roles}
            with contextlib.closing(pool):
                yield samplers, learner, hardware if pool.tuned else hardware | {"path": "plain"}
