"""Starts the engines and the learner, in this process or on a cluster."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from offbeat.algorithms import Method
from offbeat.config import Config
from offbeat.inference import Engine, analyst_config, load_engine
from offbeat.learner import Learner
from offbeat.learner.self_check import require_gradient
from offbeat.models import load_model, load_tokenizer

if TYPE_CHECKING:
    from offbeat.distributed.learners import RemoteLearner

AnyLearner: TypeAlias = "Learner | RemoteLearner"


@dataclass(frozen=True)
class Backend:
    engines: dict[str, Engine]  # "policy", and "analyst" under `mel.analyst`
    learner: AnyLearner
    hardware: dict[str, Any]


@contextlib.contextmanager
def start_backend(
    config: Config,
    tokenizer: Any,
    method: Method,
    on_tokens: Callable[[int], None],
    check: Callable[[], None],
) -> Iterator[Backend]:
    """Load the models. `check` is called wherever the work can safely stop, and may raise to stop it."""
    if config.cluster:
        from offbeat.distributed.backend import start_cluster

        with start_cluster(config, method, on_tokens, check, hasattr(tokenizer, "processor")) as parts:
            yield Backend(*parts)
        return

    def count_and_check(tokens: int) -> None:
        on_tokens(tokens)
        check()

    model = load_model(config, tokenizer)
    learner = Learner(model, method, config, check)
    with contextlib.closing(load_engine(model, config, count_and_check)) as policy:
        engines = {"policy": policy}
        tuned = policy.tuned and learner.tune()
        if not tuned:
            require_gradient(learner.policy)
        if own := analyst_config(config):
            engines["analyst"] = load_engine(
                load_model(own, load_tokenizer(own), trainable=False), own, count_and_check
            )
        yield Backend(engines, learner, model.hardware() | {"path": "tuned" if tuned else "plain"})
