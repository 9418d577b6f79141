"""Gives vLLM new weights in place, a layer at a time, under the names that they have in a checkpoint.

These are the three parts of vLLM's own `reload_weights`. That wants all weights in one call, which tensor
parallelism would have to serialise whole, and it only warns of those that it did not load.
"""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from offbeat.errors import RunError

Weights = Iterable[tuple[str, Tensor]]


def send_weights(core: Any, skeleton: Any, weights: Weights) -> None:
    """Load every weight into vLLM's `LLMEngine`. `skeleton` is the transformers model that they come from."""
    elsewhere = core.vllm_config.parallel_config.world_size > 1
    loaded: set[str] = set()
    core.collective_rpc(_begin)
    for layer in checkpoint_layers(skeleton, weights):
        sent = [(name, weight.cpu() if elsewhere else weight) for name, weight in layer.items()]
        try:
            loaded.update(*core.collective_rpc(_load, args=(sent,)))
        except Exception as error:
            raise RunError(
                f"vLLM refused {_listed(layer)} ({str(error)[:300]}). Use rollout.engine=offbeat."
            ) from error
    # What is a buffer to transformers never learns, so vLLM keeps what it read from the files.
    constant = {name.rpartition(".")[2] for name, _ in skeleton.named_buffers()}
    own = core.collective_rpc(_finish)[0]
    if stale := [name for name in own if name not in loaded and name.rpartition(".")[2] not in constant]:
        raise RunError(f"vLLM did not take new values for {_listed(stale)}. Use rollout.engine=offbeat.")


def checkpoint_layers(skeleton: Any, weights: Weights) -> Iterator[dict[str, Tensor]]:
    """Rename weights as `save_pretrained` would: Mixtral's `experts.down_proj` becomes each `experts.N.w2.weight`.

    They go by layer, since one tensor of a checkpoint may be made of several.
    """
    from transformers.core_model_loading import revert_weight_conversion

    lacking = {name for name, _ in skeleton.named_parameters()}
    for _, group in itertools.groupby(weights, lambda pair: re.sub(r"(\.\d+)\..*", r"\1", pair[0])):
        layer = dict(group)
        lacking.difference_update(layer)
        yield revert_weight_conversion(skeleton, layer)
    if lacking:  # vLLM would count a fused layer as loaded with only some of its parts
        raise RunError(f"vLLM was not given {_listed(lacking)}. Use rollout.engine=offbeat.")


def _listed(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return first + (f" and {len(others)} more weights" if others else "")


# The rest runs in each of vLLM's workers.


def _begin(worker: Any) -> None:
    from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

    with _reloading(worker) as model:
        if worker.device.type == "cpu":  # there it packs experts only while it builds their kernel
            for module in model.modules():
                if hasattr(getattr(module, "quant_method", None), "moe_kernel"):
                    module.quant_method.moe_kernel = None
        initialize_layerwise_reload(model)


def _load(worker: Any, weights: Weights) -> set[str]:
    """Return the names that vLLM has for what it loaded. A few of its models do not tell."""
    with _reloading(worker) as model:
        loaded = model.load_weights(weights)
        return set(dict(model.named_parameters()) if loaded is None else loaded)


def _finish(worker: Any) -> list[str]:
    """Return the names of all of vLLM's weights."""
    from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

    with _reloading(worker) as model:
        finalize_layerwise_reload(model, worker.model_config)
        if worker.device.type == "cpu":  # there a tied output layer would keep its packed copy of old weights
            for head in (module for module in model.modules() if isinstance(module, ParallelLMHead)):
                dispatch_cpu_unquantized_gemm(head, remove_weight=False)
        return [name for name, _ in model.named_parameters()]


@contextlib.contextmanager
def _reloading(worker: Any) -> Iterator[Any]:
    """Give the worker's model. vLLM warns of every layer with nothing to load, so `send_weights` checks instead."""
    from vllm.config import set_current_vllm_config

    log = logging.getLogger("vllm.model_executor")
    with set_current_vllm_config(worker.vllm_config), contextlib.ExitStack() as undo:
        undo.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        yield worker.get_model()
