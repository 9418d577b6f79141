"""A cluster's samplers and learners together: the `Workers` that can sample and learn at once."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar

import ray

from offbeat.algorithms import Method
from offbeat.config import Config, Data, load_config, to_plain
from offbeat.distributed.crew import Crew, last_line
from offbeat.distributed.errands import POLL_SECONDS, Errands
from offbeat.distributed.learners import Learners
from offbeat.distributed.placement import worker_needs
from offbeat.distributed.samplers import Analysts, Samplers
from offbeat.errors import InputError, RunError
from offbeat.inference import Sampler
from offbeat.runs.stored_config import absolute

T = TypeVar("T")


class Team:
    sampler: Sampler
    analyst: Sampler | None
    hardware: dict[str, Any]

    def __init__(self, config: Config) -> None:
        needs = worker_needs(config, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        self._config = _for_workers(config, "cuda" if "GPU" in needs else "cpu")
        self._errands = Errands()
        self._crew = Crew(needs, self._errands)
        self._scratch = tempfile.TemporaryDirectory(prefix="offbeat-")
        self._background = futures.ThreadPoolExecutor(1, "sampling")
        self._sampling: futures.Future[None] | None = None
        self._version_sent: int | None = None

    def start(
        self, tokenizer: Any, method: Method, on_tokens: Callable[[int], None], on_pass: Callable[[], None]
    ) -> None:
        """Apart from `__init__`, so that `close` can end the workers of a start that fails."""
        config, crew = self._config, self._crew
        assert config.cluster is not None
        self.learner = Learners(crew, config, tokenizer, on_pass)
        self.sampler = self._samplers = Samplers(crew, config, on_tokens)
        self.analyst = Analysts(self._samplers) if config.mel and config.mel.analyst else None
        meeting = str(Path(self._scratch.name, "meeting")) if config.cluster.address == "local" else None
        try:
            loading = self._samplers.load(self._samplers.workers)
            self.hardware = self.learner.load(method, meeting)
            if any(crew.results(loading)):
                self.hardware["path"] = "plain"
        except (InputError, RunError):
            raise
        except Exception as error:
            raise RunError(f"A worker failed while loading the model: {last_line(error)}") from error
        self.hardware |= {"samplers": config.cluster.samplers, "learners": config.cluster.learners}

    @contextlib.contextmanager
    def sampling_with(self, version: int, step: int) -> Iterator[None]:
        self.wait()
        if version != self._version_sent:
            self._samplers.use([])  # the object store need not hold two versions
            self._samplers.use(self.learner.ask("send_weights", version != step))
            self._version_sent = version
        yield

    def meanwhile(self, sampling: Callable[[], None]) -> None:
        self._sampling = self._background.submit(sampling)

    def wait(self) -> None:
        if self._sampling:
            while not futures.wait([self._sampling], POLL_SECONDS).done:
                self._errands.serve()
            self._sampling.result()

    def in_foreground(self, work: Callable[[], T]) -> T:
        return self._errands.run(work)

    def close(self) -> None:
        self._errands.closed = True
        self._crew.close()  # first, so that any sampling fails at once
        self._background.shutdown()
        self._scratch.cleanup()


def _for_workers(config: Config, device: str) -> Config:
    """Without the data and the user's functions, and with paths that mean the same in any working folder."""
    functions = {"algorithm.advantage": "mean", "algorithm.mask": "none", "algorithm.weight": "one"}
    changes = functions | {"reward": "math", "device": device, "model": absolute(config.model)}
    changes["schedule"] = to_plain(config.schedule)  # which `data.rollouts` may have decided
    if config.mel:
        changes["mel.analyst"] = absolute(config.mel.analyst)
    return load_config(dataclasses.replace(config, data=Data()), changes)
