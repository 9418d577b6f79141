"""Times this checkout of offbeat on a case, and the floor under its decoding step."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.speed.case import GROUP, Case, Result, serve
from benchmarks.speed.stopwatch import Stopwatch, loader

_PRODUCTS = [
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    ["self_attn.o_proj"],
    ["mlp.gate_proj", "mlp.up_proj"],
    ["mlp.down_proj"],
]
_STEPS_PER_FLOOR = 4


def train(case: Case) -> Result:
    # The trainer is imported only after this, since it may import Numba.
    if not case.kernels:
        sys.modules["numba"] = None
    from offbeat.policy import starting
    from offbeat.trainer import launch
    from offbeat.trainer.progress import Progress

    stopwatch, progress = Stopwatch(case), Progress()
    progress.on_start, progress.on_step = stopwatch.start, stopwatch.lap
    with patch.object(starting, "load_model", loader(starting.load_model, case.full_length)):
        return stopwatch.run(launch.start, progress)


def floor(model: Any, rows: int) -> Callable[[], None]:
    """Return a function that runs a decoding step's matrix products and nothing else."""
    from offbeat.inference.packed import pack

    layers = range(model.architecture.num_hidden_layers)
    groups = [[f"model.layers.{i}.{name}" for name in names] for i in layers for names in _PRODUCTS]
    groups.append(["lm_head"])
    widths = [model.module.get_submodule(names[0]).in_features for names in groups]
    # Products of one width share an input, which is then in the CPU's cache as a real one would be.
    inputs = {
        width: torch.randn(rows, width, dtype=model.dtype, device=model.device) for width in set(widths)
    }
    products = [(pack(model, *names), inputs[width]) for names, width in zip(groups, widths, strict=True)]

    @torch.inference_mode()
    def run() -> None:
        for product, given in products:
            product(given)
        if model.device.type == "cuda":
            torch.cuda.synchronize()

    return run


def decode(case: Case) -> Result:
    from offbeat.config import ModelSettings, SamplerSettings
    from offbeat.inference import generate, load_sampler
    from offbeat.models import load_model, load_tokenizer

    config, rows, drawn = case.config(), GROUP * len(case.prompt_ids), []
    model = loader(load_model, full_length=True)(
        ModelSettings.of(config), load_tokenizer(ModelSettings.of(config)), trainable=False
    )
    engine, products = load_sampler(model, SamplerSettings.of(config), drawn.append), floor(model, rows)
    # Kernels are built on first sight of a shape, which is no part of a typical step.
    generate(engine, case.but(max_tokens=3).requests())
    products()

    drawn.clear()
    for key, request in enumerate(case.requests()):
        engine.add(key, request)
    while rows not in drawn:  # The prefill is over once every row has drawn a token.
        if engine.step():
            sys.exit(f"The engine never had all {rows} rows in one batch.")
    steps, floors, finished = [], [], False
    while not finished:
        started = time.perf_counter()
        finished = engine.step()
        steps.append(time.perf_counter() - started)
        if len(steps) % _STEPS_PER_FLOOR == 0:  # They take turns, since a shared machine's speed drifts.
            started = time.perf_counter()
            products()
            floors.append(time.perf_counter() - started)
    return {"step": statistics.mean(steps), "floor": statistics.mean(floors)}


if __name__ == "__main__":
    serve(train, decode)
