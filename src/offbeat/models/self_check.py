"""Holds what the engine's and the learner's start-up checks share. Both compare with the model's own forward pass."""

import contextlib
import dataclasses
import inspect
import itertools
import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from offbeat.config.schema import Speed
from offbeat.models.architectures import after_head, context_length, unsupported_feature
from offbeat.models.attention import UnsupportedError
from offbeat.models.hardware import is_out_of_memory
from offbeat.models.model import LanguageModel
from offbeat.models.vision import TUNED_TYPES, with_trial_picture
from offbeat.samples import TrainSample

# These are relative errors. Rounding stays well below them, and a wrong mask or position goes well above.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
SLOWER_BECAUSE = "which is slower, because"  # every line about a fallback says this
# A trial's completions cross into a new block of the cache. A GPU's kernels must also go through several tiles.
_PROMPT_TOKENS = {"cpu": 30, "cuda": 158}
_GPU_PATHS = {"compile": "compilation", "cuda_graphs": "CUDA graphs", "varlen_attention": "the GPU kernels"}


def trial_samples(model: LanguageModel) -> list[TrainSample]:
    """Make two branches of one prompt and an unrelated sequence, so that any leak between them shows."""
    ids = [index % model.architecture.vocab_size for index in range(11, 400, 7)]
    length = min(_PROMPT_TOKENS.get(model.device.type, 30), (context_length(model.architecture) or 999) - 7)
    prompt = (3 * ids)[: max(length, 1)]
    pairs = (prompt, ids[30:34]), (prompt, ids[34:38]), (ids[40:43], ids[43:48])
    samples = [TrainSample(*pair) for pair in pairs]
    if model.vision:
        samples[:2] = [with_trial_picture(sample, model.vision.processor) for sample in samples[:2]]
    return samples


def fixed_experts(*models: LanguageModel) -> contextlib.ExitStack:
    """In bf16, send every token to the first experts until the result closes, with its own weights in order.

    Rounding can tip a router's choice either way on either path, which would look like a fault.
    """

    def reroute(module: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if len(inputs) != 3 or inputs[1].is_floating_point():
            return None
        states, chosen, weights = inputs
        first = torch.arange(chosen.shape[-1], device=chosen.device).expand_as(chosen).contiguous()
        return states, first, weights.sort(-1).values

    hooks = contextlib.ExitStack()
    for model in models:
        for module in model.module.modules() if model.dtype == torch.bfloat16 else ():
            if type(module).__name__.endswith("Experts"):
                hooks.enter_context(module.register_forward_pre_hook(reroute))
    return hooks


def rounding_otherwise(model: LanguageModel) -> RemovableHandle:
    """Move the embeddings by less than bf16's spacing for a while, to show how much rounding alone changes."""

    def move(module: object, inputs: object, output: Tensor) -> Tensor:
        return output * (1 + torch.arange(output.shape[-1], device=output.device).cos() / 512)

    return model.module.get_input_embeddings().register_forward_hook(move)


def is_rounding(model: LanguageModel, error: float, tolerance: float, noise: Callable[[], float]) -> bool:
    """Accept an error within the tolerance. A model that magnifies bf16's rounding gets up to three times that."""
    return error < tolerance or (
        model.dtype == torch.bfloat16 and error < 3 * tolerance and error < 3 * noise()
    )


def fault_of(check: Callable[[], str | None]) -> str | None:
    """Run a check that returns its fault, if any. Raising is a fault too."""
    # It would advise installing kernels for the model's own recurrent layers, which only this check runs.
    advice = logging.getLogger("transformers.integrations.hub_kernels")
    disabled, advice.disabled = advice.disabled, True
    try:
        return check()
    except UnsupportedError as error:
        return str(error)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"a trial pass raised {type(error).__name__} ({str(error).partition(chr(10))[0]})"
    finally:
        advice.disabled = disabled


def try_gpu_paths(
    work: str, model: LanguageModel, speed: Speed, trial: Callable[[Speed], str | None]
) -> str | None:
    """Try ever fewer of a GPU's fast paths until `trial` finds no fault, or give the fault that it finds with none."""
    wanted, reason = [key for key in _GPU_PATHS if model.device.type == "cuda" and getattr(speed, key)], None
    for count in range(len(wanted) + 1):
        for dropped in itertools.combinations(wanted, count):
            if fault := trial(dataclasses.replace(speed, **dict.fromkeys(dropped, False))):  # type: ignore[arg-type]
                reason = fault
                continue
            if names := " and ".join(_GPU_PATHS[key] for key in dropped):
                logging.getLogger("offbeat").warning(
                    "%s without %s, %s %s.", work, names, SLOWER_BECAUSE, reason
                )
            return None
    return reason


def warn_of_plain_path(reason: str) -> None:
    logging.getLogger("offbeat").warning("Taking the plain path, %s %s.", SLOWER_BECAUSE, reason)


@torch.no_grad()
def why_not_tuned(model: LanguageModel, plain_logits: Callable[[list[TrainSample]], Tensor]) -> str | None:
    """Give a reason against the tuned path that shows without running it."""
    if model.device.type == "mps":
        return "the tuned one does not run on mps"
    if reason := unsupported_feature(model.decoder, model.architecture):
        return reason
    if "position_ids" not in inspect.signature(model.decoder.forward).parameters:
        return "this model cannot be told its tokens' positions"
    if model.vision and model.module.config.model_type not in TUNED_TYPES:
        return "the tuned one does not know how this model attends to pictures"
    # A soft cap hardly moves ordinary logits, so large ones take their place.
    raw = []

    def enlarge(module: object, inputs: object, output: Tensor) -> Tensor:
        raw.append(torch.linspace(-90, 90, output.shape[-1]).to(output).expand_as(output))
        return raw[0].clone()

    with model.module.get_output_embeddings().register_forward_hook(enlarge):
        expected = plain_logits([TrainSample([0], [0])]).float()
    if not relative_error(after_head(model.architecture, raw[0][0].float()), expected) < 1e-2:
        return "this model changes its logits in a way that the tuned one does not know"
    return None


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
