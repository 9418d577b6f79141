"""Starts a cluster's engines and learners, and ends them with the run."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray

from offbeat.algorithms import Method
from offbeat.config import Config, Data, load_config, to_plain
from offbeat.config.schema import EPISODE_KEYS
from offbeat.distributed.engines import RemoteEngine
from offbeat.distributed.learners import RemoteLearner
from offbeat.distributed.placement import worker_needs
from offbeat.distributed.pool import EnginePool
from offbeat.distributed.session import connected
from offbeat.distributed.workers import WorkerGroup, last_line
from offbeat.errors import InputError, RunError
from offbeat.inference import Engine
from offbeat.runs.stored_config import absolute


@contextlib.contextmanager
def start_cluster(
    config: Config,
    method: Method,
    on_tokens: Callable[[int], None],
    check: Callable[[], None],
    has_pictures: bool = False,
) -> Iterator[tuple[dict[str, Engine], RemoteLearner, dict[str, Any]]]:
    """Give the engines, the learner and the hardware."""
    with connected(config), tempfile.TemporaryDirectory(prefix="offbeat-") as scratch:
        needs = worker_needs(config, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        config = _for_workers(config, "cuda" if "GPU" in needs else "cpu", has_pictures)
        assert config.cluster is not None
        with contextlib.closing(WorkerGroup(needs)) as group:
            learner = RemoteLearner(group, config, check)
            meeting = str(Path(scratch, "meeting")) if config.cluster.address == "local" else None
            try:
                pool = EnginePool(group, config, learner)
                # vLLM measures the GPU's free memory as it starts, so a learner there must have settled.
                loading = [] if config.cluster.colocate else pool.load(pool.workers)
                hardware = learner.load(method, meeting)
                pool.tuned = all(group.results(loading or pool.load(pool.workers)))
            except (InputError, RunError):
                raise
            except Exception as error:
                raise RunError(f"A worker failed while loading the model: {last_line(error)}") from error
            hardware |= {"samplers": config.cluster.samplers, "learners": config.cluster.learners}
            engines: dict[str, Engine] = {role: RemoteEngine(pool, role, on_tokens) for role in pool.models}
            with contextlib.closing(pool):
                yield engines, learner, hardware if pool.tuned else hardware | {"path": "plain"}


def _for_workers(config: Config, device: str, has_pictures: bool) -> Config:
    """Drop the data and the user's functions, and make paths mean the same in any working folder."""
    functions = {"algorithm.advantage": "mean", "algorithm.mask": "none", "algorithm.weight": "one"}
    changes = functions | {"reward": "math", "device": device, "model": absolute(config.model)}
    changes |= dict.fromkeys(EPISODE_KEYS)
    changes["schedule"] = to_plain(config.schedule)  # which `data.rollouts` may have decided
    if config.mel:
        changes["mel.analyst"] = absolute(config.mel.analyst)
    data = Data(chat_template_kwargs=config.data.chat_template_kwargs)  # they may change how a turn ends
    if has_pictures:  # a worker loads the processor only if this key is set
        data = dataclasses.replace(data, processor_kwargs=config.data.processor_kwargs or {})
    return load_config(dataclasses.replace(config, data=data), changes)
