"""Uses vLLM as the engine, one of its steps at a time."""

import gc
import heapq
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from offbeat.config import ModelSettings, SamplerSettings
from offbeat.errors import InputError, RunError
from offbeat.inference.sampling import reached_stop
from offbeat.inference.vllm_weights import send_weights
from offbeat.models import base_of, load_tokenizer
from offbeat.models.architectures import position_switch
from offbeat.models.hardware import choose_device, choose_dtype
from offbeat.models.loading import load_end_tokens, load_published_config, skeleton
from offbeat.models.memory import cache_bytes
from offbeat.models.sources import opening
from offbeat.samples import Request, Sample, TopLogprobs, Truncation
from offbeat.seeds import derive_seed

# On a CPU, vLLM would need a compiler, and it crashes if a seeded prompt is split across steps.
_ON_A_CPU: dict[str, Any] = {"enforce_eager": True, "enable_chunked_prefill": False, "max_num_seqs": 16}
_DROPPED = -9000  # vLLM gives a token that it has dropped −∞ or −9999


@dataclass
class _Sequence:
    """A sequence is one seed of a request. It is a request of its own to vLLM, whose cache shares the prompt."""

    key: int
    request: Request
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    candidates: list[list[int]] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    sample: Sample | None = None  # once it has finished

    def add(self, token: int, found: dict[int, Any]) -> None:
        """Take a drawn token, with the log-probs that vLLM found for it and for the likeliest ones."""
        if not math.isfinite(found[token].logprob):
            raise RunError("vLLM's log-probs are not finite. Lower optim.lr, or try dtype=float32.")
        kept = {one: value.logprob for one, value in found.items() if value.logprob > _DROPPED}
        total = 0.0
        if self.request.truncation and self.request.truncation.top_k:
            # It keeps tokens that tie with the last of the top k, so its sum may cover more than these.
            total = math.log(math.fsum(map(math.exp, kept.values())))
            self.candidates.append(list(kept))
        if count := self.request.top_logprobs:
            self.top_logprobs.append(
                [(one, kept[one] - total) for one in heapq.nlargest(count, kept, kept.__getitem__)]
            )
        self.token_ids.append(token)
        self.logprobs.append(found[token].logprob - total)

    def so_far(self, truncated: bool) -> Sample:
        return Sample(
            self.token_ids, self.logprobs, truncated, self.candidates or None, self.top_logprobs or None
        )


class VllmEngine:
    tuned = True

    def __init__(
        self,
        model: ModelSettings,
        settings: SamplerSettings,
        gpu_share: float | None = None,
        on_tokens: Callable[[int], None] = lambda _: None,
        tensor_parallel: int = 1,
    ) -> None:
        """With a `gpu_share`, vLLM keeps that much of each GPU. Without one, it takes turns with a learner."""
        vllm, self.on_tokens = _import_vllm(), on_tokens
        options = _options(model, tensor_parallel) | _memory_options(model, settings, gpu_share)
        self._tokenizer, self._skeleton = load_tokenizer(model), skeleton(model)
        self._ends, self._offloads = load_end_tokens(model, self._tokenizer), options["enable_sleep_mode"]
        self._requests: dict[int, dict[str, _Sequence]] = {}  # the unfinished ones, by key and vLLM's id
        self._running: dict[str, _Sequence] = {}
        self._finished: dict[int, list[Sample]] = {}
        try:
            self.core = vllm.LLM(**options).llm_engine
        except Exception as error:
            cause = " ".join(str(error).split())[:400]
            raise InputError(
                f"vLLM cannot start with the model {model.model}: {cause} Try rollout.engine=offbeat."
            ) from error

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Load in place. It must be every weight, since vLLM rebuilds fused layers from what it is given."""
        self._wake()
        send_weights(self.core, self._skeleton, weights)
        if not self.core.reset_prefix_cache(reset_running_requests=True):
            raise RunError("vLLM kept prompts that older weights computed. Use rollout.engine=offbeat.")

    def add(self, key: int, request: Request) -> None:
        if request.grammar:
            raise InputError("vLLM is not given grammars. Use rollout.engine=offbeat.")
        # vLLM shortens its context to what the cache holds, and would cut a completion there without a word.
        needed, room = len(request.prompt_ids) + request.max_tokens, self.core.model_config.max_model_len
        if needed > room:
            raise InputError(
                f"A prompt and its completion may take {needed} tokens, but vLLM has room for {room}. "
                "Raise rollout.cache_gib, or lower rollout.max_tokens."
            )
        self._requests[key] = {}
        for index, seed in enumerate(request.seeds):
            name = f"{key}/{index}"
            self.core.add_request(
                name, {"prompt_token_ids": request.prompt_ids}, self._sampling_params(request, seed)
            )
            self._requests[key][name] = self._running[name] = _Sequence(key, request)

    def _sampling_params(self, request: Request, seed: int) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        rule = request.truncation or Truncation()
        return SamplingParams(
            top_k=rule.top_k or 0,
            top_p=1.0 if rule.top_p is None else max(rule.top_p, 1e-9),
            min_p=rule.min_p or 0.0,
            temperature=request.temperature,
            max_tokens=request.max_tokens,
            # With the same seed, a completion that goes on would use its first random numbers again.
            seed=derive_seed(seed, request.resumed) if request.resumed else seed,
            # These come besides the drawn token's.
            logprobs=min(rule.top_k or request.top_logprobs, self.core.model_config.get_vocab_size()),
            ignore_eos=True,  # our end tokens take the place of its own
            stop_token_ids=[end for end in self._ends if end < self.core.model_config.get_vocab_size()],
            detokenize=False,  # we look for stop texts ourselves, since it takes only four
            output_kind=RequestOutputKind.DELTA,
        )

    def step(self) -> dict[int, list[Sample]]:
        if self._running:
            self._wake()
            outputs = self.core.step()
            self.on_tokens(sum(self._extend(output.request_id, output.outputs[0]) for output in outputs))
        finished, self._finished = self._finished, {}
        return finished

    def _extend(self, name: str, output: Any) -> int:
        """Add a step's tokens to their sequence, and return how many it took."""
        sequence = self._running[name]
        request, ids, before = sequence.request, sequence.token_ids, len(sequence.token_ids)
        earlier = request.prompt_ids[request.start :]
        for token, found in zip(output.token_ids, output.logprobs or (), strict=True):
            sequence.add(token, found)
            stopped = request.stop and reached_stop(self._tokenizer, earlier + ids, request.stop)
            if (ended := token in self._ends or stopped) or len(ids) == request.max_tokens:
                self._retire(name, sequence.so_far(truncated=not ended))
                break
        if output.finish_reason and sequence.sample is None:
            raise RunError(f"vLLM gave up a completion ({output.finish_reason}). Use rollout.engine=offbeat.")
        return len(ids) - before

    def _retire(self, name: str, sample: Sample) -> None:
        sequence = self._running.pop(name)
        sequence.sample = sample
        self.core.abort_request([name])  # it knows nothing of stop texts
        group = self._requests[sequence.key].values()
        if len(samples := [one.sample for one in group if one.sample]) == len(group):
            self._finished[sequence.key] = samples
            del self._requests[sequence.key]

    def drawn(self, key: int) -> list[int]:
        return list(self._requests[key][f"{key}/0"].token_ids) if key in self._requests else []

    def abort(self, key: int) -> None:
        self._finished.pop(key, None)
        self.core.abort_request(
            [name for name in self._requests.pop(key, ()) if self._running.pop(name, None)]
        )

    def interrupt(self) -> dict[int, list[Sample]]:
        found = self._finished | {
            key: [one.sample or one.so_far(truncated=True) for one in group.values()]
            for key, group in self._requests.items()
        }
        for key in found:
            self.abort(key)
        return found

    def sleep(self) -> None:
        """Drop the cache, and beside a learner move the weights to main memory. A busy engine stays as it is."""
        if self._running or self.core.is_sleeping():
            return
        if self._offloads:
            self.core.sleep(level=1)
        else:
            self.core.reset_prefix_cache()

    def _wake(self) -> None:
        if self.core.is_sleeping():
            torch.cuda.empty_cache()  # vLLM's allocator cannot use what torch keeps from the learner's step
            self.core.wake_up()

    def close(self) -> None:
        """Shut vLLM down. It freezes the garbage collector's heap, so nothing else would free its memory."""
        if hasattr(self, "core"):
            self._wake()  # its allocator frees only memory that is mapped
            self.core.engine_core.shutdown()
            del self.core
            gc.collect()
            torch.cuda.empty_cache()


def _import_vllm() -> Any:
    # With its engine in this process, vLLM steps when we say, and takes our tensors without serialising them.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for results
    try:
        import vllm
    except ImportError as error:
        raise InputError(f"vLLM cannot be imported ({error}). Run: pip install 'offbeat[vllm]'") from error
    return vllm


def _options(model: ModelSettings, tensor_parallel: int) -> dict[str, Any]:
    published = load_published_config(model)
    if getattr(published, "quantization_config", None):
        raise InputError(
            f"The model {model.model} is stored quantised, so vLLM could not take its trained weights. "
            "Use rollout.engine=offbeat, or the model that it was made from."
        )
    with opening(model) as name:
        source, device = base_of(name), choose_device(model.device)
    return (_ON_A_CPU if device.type == "cpu" else {}) | {
        "model": source,
        "trust_remote_code": model.trust_remote_code,
        "dtype": str(choose_dtype(model.dtype, device)).removeprefix("torch."),
        "load_format": "safetensors",  # never a pickle
        "use_tqdm_on_load": False,
        "language_model_only": True,  # a vision tower would only take memory
        "logprobs_mode": "processed_logprobs",  # its default leaves the temperature out
        "max_logprobs": -1,  # for the candidates under top_k, and for score centering
        "generation_config": "vllm",  # not the model's own top_k or repetition penalty
        "enable_prefix_caching": True,
        # As much as the cache can hold, but not so much that vLLM turns to longrope's other positions.
        "max_model_len": position_switch(published.get_text_config()) or -1,
        "tensor_parallel_size": tensor_parallel,
        "distributed_executor_backend": "uni" if tensor_parallel == 1 else "mp",
    }


def _memory_options(
    model: ModelSettings, settings: SamplerSettings, gpu_share: float | None
) -> dict[str, Any]:
    """Beside a learner, whose optimiser and gradients are yet to come, the cache is as large as our engine's."""
    on_gpu = choose_device(model.device).type == "cuda"
    sized = gpu_share is None or settings.cache_gib or not on_gpu
    return {
        "enable_sleep_mode": on_gpu and gpu_share is None,
        "kv_cache_memory_bytes": cache_bytes(model, settings) if sized else None,
        # Once the cache has a size, this is only the share that must be free at the start.
        "gpu_memory_utilization": 0.01 if sized else gpu_share,
    }
