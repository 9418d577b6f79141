"""Defines the object that holds a model's sampler and learner, and hands weights from one to the other."""

import atexit
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError

from offbeat import models
from offbeat.algorithms import Loss, Objective
from offbeat.algorithms.own import OwnFunction
from offbeat.config import Algorithm, Config, ModelSettings, load_config
from offbeat.config.fields import convert, shown, suggest
from offbeat.config.kinds import NonNegativeFloat, PositiveInt
from offbeat.config.parts import FrozenModel
from offbeat.config.presets import PRESETS
from offbeat.envs import Sampling
from offbeat.errors import InputError, RunError
from offbeat.inference import generate
from offbeat.learner.interface import with_old_logprobs
from offbeat.policy import arguments
from offbeat.policy.starting import start
from offbeat.runs.files import replacing
from offbeat.samples import Request, TopLogprobs, TrainSample
from offbeat.seeds import derive_seed
from offbeat.usercode import job

log = logging.getLogger("offbeat")


@dataclasses.dataclass(frozen=True)
class PolicySample:
    """This is one answer to a prompt, with all that is needed to learn from it later."""

    text: str  # without special tokens
    prompt_ids: list[int]
    token_ids: list[int]  # with the end token
    logprobs: list[float]  # of each token, at `temperature`
    truncated: bool  # it reached `max_tokens`
    version: int  # the optimiser steps that had changed the weights that drew it
    temperature: float
    candidates: list[list[int]] | None = dataclasses.field(default=None, repr=False)
    top_logprobs: list[TopLogprobs] | None = dataclasses.field(default=None, repr=False)


class Policy:
    """A policy is a language model that can be sampled from and trained, in this process or on a cluster.

    It has two halves: a sampler, which draws tokens, and a learner, which holds the weights and their optimiser.
    `offbeat.load` makes one for a researcher's own loop of `sample`, `forward_backward` and `optim_step`, in which
    the sampler takes the new weights before it next draws. The trainer uses `samplers` and `learner` directly, and
    calls `sync` only when its schedule says so.
    """

    def __init__(
        self,
        config: Config,
        tokenizer: Any,
        others: Mapping[str, FrozenModel] | None = None,
        on_tokens: Callable[[int], None] = lambda _: None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`others` names frozen models by role. `check` is called wherever work can stop, and may raise to stop it."""
        self.config, self.tokenizer, self.held = config, tokenizer, contextlib.ExitStack()
        parts = self.held.enter_context(start(config, tokenizer, others or {}, on_tokens, check))
        self.samplers, self.learner, self.hardware = parts
        # One that is left open closes on exit, before Ray shuts down and Python takes its modules apart.
        atexit.register(weakref.finalize(self, self.held.close))
        self._version, self._synced, self._calls = 0, False, itertools.count()

    def sync(self, reference: bool = False) -> None:
        """Give the sampler the learner's present weights, or the reference model's."""
        merged = self.config.rollout.engine == "vllm"
        self.samplers["policy"].load_weights(self.learner.weights(reference, merged))
        self._synced = not reference

    def rest_samplers(self) -> None:
        """Free the samplers' memory for the learner, and drop their cached prefixes, which change the rounding."""
        for sampler in self.samplers.values():
            sampler.sleep()

    def sample(
        self, prompts: Any, n: int = 1, *, seed: int | None = None, **options: Any
    ) -> list[list[PolicySample]]:
        """Draw `n` answers to each prompt from the newest weights. A prompt is a text, messages or token ids.

        The options are `max_tokens`, `temperature` (0 is greedy), `stop`, `top_k`, `top_p` and `min_p`, and default
        to the keys under `rollout`. Without a `seed`, each call draws anew.
        """
        self._refuse_closed()
        requests = self._requests(prompts, convert(n, PositiveInt, "n"), seed, options)
        if not self._synced:
            self.sync()
        try:
            groups = generate(self.samplers["policy"], requests)
        finally:
            self.rest_samplers()
        decode = functools.partial(
            self.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return [
            [
                PolicySample(
                    decode(one.token_ids),
                    list(request.prompt_ids),
                    one.token_ids,
                    one.logprobs or [],
                    one.truncated,
                    self._version,
                    request.temperature or 1.0,
                    one.candidates,
                    one.top_logprobs,
                )
                for one in group
            ]
            for request, group in zip(requests, groups, strict=True)
        ]

    def _requests(self, prompts: Any, n: int, seed: int | None, options: dict[str, Any]) -> list[Request]:
        known = ("max_tokens", "temperature", "stop", "top_k", "top_p", "min_p")
        if unknown := options.keys() - known:
            raise InputError(f"sample takes no {min(unknown)}. {suggest(min(unknown), known)}")
        greedy = options.get("temperature") == 0
        given = {k: v for k, v in options.items() if v is not None and not (greedy and k == "temperature")}
        rollout = (config := load_config(self.config, {"rollout": given})).rollout
        changes = {"temperature": 0.0, "truncation": None} if greedy else {}
        sampling = Sampling.of(config, top_logprobs=config.algorithm.score_centering, **changes)
        name = ("call", next(self._calls)) if seed is None else ("seed", convert(seed, int, "seed"))
        limit = models.prompt_limit(self._architecture, rollout.max_tokens, "max_tokens")
        requests = []
        for index, prompt in enumerate(arguments.as_list(prompts, "prompts")):
            ids = arguments.prompt_ids(
                prompt, f"prompts[{index}]", self.tokenizer, self.config.data, self._architecture.vocab_size
            )
            if limit is not None and len(ids) > limit:
                raise InputError(
                    f"prompts[{index}] has {len(ids):,} tokens, and the model has room for {limit:,} beside "
                    f"max_tokens={rollout.max_tokens}. Shorten it, or lower max_tokens."
                )
            seeds = [derive_seed(self.config.seed, "sample", *name, index, draw) for draw in range(n)]
            requests.append(sampling.request(ids, (), seeds))
        return requests

    def logprobs(self, samples: Any) -> list[list[float]]:
        """Score each sample's tokens under the newest weights, at the temperature that drew them."""
        self._refuse_closed()
        return self.learner.logprobs(self._read(samples))

    def forward_backward(self, samples: Any, advantages: Any, loss: Any = None) -> float:
        """Add the gradient of the loss, summed over the samples' tokens, to that of earlier calls. Return the sum.

        An advantage is a number, or a list with one for each token. `loss` is a preset's name, or
        `f(logp, old, advantage)`, which gives each token's loss. It defaults to the config's `algorithm`.
        """
        self._refuse_closed()
        chosen, samples = self._loss(loss), arguments.as_list(samples, "samples")
        read = self._read(samples)
        batch = [
            dataclasses.replace(one, advantage=advantage)
            for one, advantage in zip(read, arguments.advantages_for(read, advantages), strict=True)
        ]
        # Centering changes nothing on the newest weights' samples, so only older ones need the record.
        for index, sample in enumerate(samples if chosen.score_centering else ()):
            if not batch[index].top_logprobs and arguments.field_of(sample, "version") != self._version:
                raise InputError(
                    f"This loss needs the sampler's top log-probs, and samples[{index}] has none. "
                    f"Load the model with algorithm={{'score_centering': {chosen.score_centering}}}."
                )
        batch = [one for one in batch if np.any(one.advantage) or not chosen.needs_advantage]
        return self.learner.forward_backward(with_old_logprobs(batch, self.learner), chosen).loss

    def optim_step(self, lr: float | None = None) -> float:
        """Take a step of AdamW on the gradient so far, clear it, and return its norm before clipping."""
        self._refuse_closed()
        rate = convert(self.config.optim.lr if lr is None else lr, NonNegativeFloat, "lr")
        self._synced = False
        step = self.learner.optim_step(rate)
        if step.skipped:
            log.warning(
                "The loss or its gradient is not finite, so this step leaves the weights as they were."
            )
        self._version += not step.skipped
        return step.grad_norm

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model, or under LoRA its adapter. It replaces an earlier save, but never deletes another file."""
        self._refuse_closed()
        path = Path(convert(folder, str, "folder")).expanduser().resolve()
        try:
            with replacing(path) as partial:
                self.learner.save_model(partial)
                if path.exists() and (others := set(os.listdir(path)) - set(os.listdir(partial))):  # noqa: PTH208
                    raise InputError(
                        f"{folder} holds {min(others)}, which would be lost. Choose another folder."
                    )
        except (OSError, SafetensorError) as error:
            raise RunError(f"Cannot write to {folder} ({error}). Choose another folder.") from error

    def close(self) -> None:
        """Free the model's memory, and end any workers."""
        if self.samplers:
            self.samplers = {}
            del self.learner
        with job():  # whose end puts the process's memory settings back
            self.held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse_closed(self) -> None:
        if not self.samplers:
            raise RunError("This policy is closed. Call offbeat.load again.")

    @functools.cached_property
    def _architecture(self) -> Any:
        return models.load_architecture(ModelSettings.of(self.config))

    def _read(self, samples: Any) -> list[TrainSample]:
        vocabulary, context = self._architecture.vocab_size, models.context_length(self._architecture)
        read = []
        for index, sample in enumerate(arguments.as_list(samples, "samples")):
            name = f"samples[{index}]"
            read.append(arguments.train_sample(sample, name, vocabulary, self.config.rollout.temperature))
            if context and (length := len(read[-1].input_ids) + 1) > context:
                raise InputError(
                    f"{name} has {length:,} tokens, and the model's context is {context:,}. Shorten it."
                )
        return read

    def _loss(self, loss: Any) -> Loss:
        if callable(loss):
            return Loss(function=OwnFunction(loss, "loss", differentiable=True))
        if loss is not None and not (isinstance(loss, str) and loss in PRESETS):
            raise InputError(
                f"loss is {shown(loss)}, but must be a function or a preset's name. {suggest(loss, PRESETS)}"
            )
        return self._own_loss if loss is None else Objective(Algorithm.parse(loss)).loss

    @functools.cached_property
    def _own_loss(self) -> Loss:
        return Objective(self.config.algorithm).loss
