"""Uses vLLM as the engine. Each call follows the source of the pinned release, and none has been tested on it."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from offbeat.config import Config
from offbeat.errors import InputError, RunError
from offbeat.models import base_of, load_architecture
from offbeat.models.architectures import end_tokens, position_switch
from offbeat.models.hardware import choose_device, choose_dtype
from offbeat.records import Request, Sample


class VllmEngine:
    tuned = True

    def __init__(
        self,
        config: Config,
        gpu_share: float,
        on_tokens: Callable[[int], None] = lambda _: None,
        tensor_parallel: int = 1,
    ) -> None:
        # With its engine in this process, vLLM takes our tensors as they are, without serialising them.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for results
        try:
            import vllm
        except ImportError as error:
            raise InputError(
                f"vLLM cannot be imported ({error}). Run: pip install 'offbeat[vllm]'"
            ) from error

        self.on_tokens, self._settings = on_tokens, vllm.SamplingParams
        # vLLM knows the end tokens of the tokenizer and of the generation config, but not these.
        self._ends = end_tokens(load_architecture(config))
        self._waiting: dict[int, Request] = {}
        cache, folder = config.rollout.cache_gib, Path(str(config.model)).expanduser()
        self.llm = vllm.LLM(
            base_of(str(folder if folder.is_dir() else config.model)),
            trust_remote_code=config.trust_remote_code,
            dtype=str(choose_dtype(config.dtype, choose_device(config.device))).removeprefix("torch."),
            load_format="safetensors",  # never a pickle
            logprobs_mode="processed_logprobs",  # its default leaves the temperature out
            generation_config="vllm",  # not the model's own top_k or repetition penalty
            enable_prefix_caching=True,
            # As much as the cache can hold, but not so much that vLLM turns to longrope's other positions.
            max_model_len=position_switch(load_architecture(config)) or -1,
            tensor_parallel_size=tensor_parallel,
            distributed_executor_backend="uni" if tensor_parallel == 1 else "mp",
            gpu_memory_utilization=gpu_share,
            kv_cache_memory_bytes=int(cache * 2**30) if cache else None,
        )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Load in place. It must be every weight, since vLLM rebuilds fused layers from what it is given."""
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if not self.llm.reset_prefix_cache():
            raise RunError("vLLM kept prompts that older weights computed. Use rollout.engine=offbeat.")

    def add(self, key: int, request: Request) -> None:
        self._waiting[key] = request

    def sleep(self) -> None:
        """vLLM keeps its share of the GPU."""

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()

    def step(self) -> dict[int, list[Sample]]:
        """Run all the requests that have come, which vLLM batches by itself."""
        requests, self._waiting = self._waiting, {}
        # One request a completion, so that each has its own seed. The prefix cache shares their prompt.
        each = [(request, seed) for request in requests.values() for seed in request.seeds]
        if not each:
            return {}
        outputs = self.llm.generate(
            [{"prompt_token_ids": request.prompt_ids} for request, _ in each],
            [self._settings_for(request, seed) for request, seed in each],
            use_tqdm=False,
        )
        samples = [_sample(output.outputs[0]) for output in outputs]
        self.on_tokens(sum(len(sample.token_ids) for sample in samples))
        in_turn = iter(samples)
        return {key: [next(in_turn) for _ in request.seeds] for key, request in requests.items()}

    def _settings_for(self, request: Request, seed: int) -> Any:
        return self._settings(
            temperature=request.temperature,
            max_tokens=request.max_tokens,
            seed=seed,
            logprobs=0,  # those of the drawn tokens, and of no others
            stop=list(request.stop),
            stop_token_ids=list(self._ends),
            detokenize=bool(request.stop),
            skip_special_tokens=False,
        )


def _sample(output: Any) -> Sample:
    token_ids = list(output.token_ids)
    logprobs = [found[token].logprob for token, found in zip(token_ids, output.logprobs, strict=True)]
    return Sample(token_ids, logprobs, truncated=output.finish_reason == "length")
