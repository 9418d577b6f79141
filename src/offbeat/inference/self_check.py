"""At start-up, compare all that the run will use with the model's own forward pass, kernels installed."""

import logging
from typing import Any

import torch
from torch import Tensor

from offbeat.config import Config
from offbeat.errors import InputError
from offbeat.inference import make_sampler
from offbeat.models import Policy, gathered, is_out_of_memory
from offbeat.records import Request, TrainSample

log = logging.getLogger("offbeat")

# Relative errors. Rounding gives a tenth of these, and a wrong mask or position several times as much.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def choose_path(policy: Policy, config: Config, samples: bool = True) -> None:
    """Put the policy on the tuned path if that gives the model's own numbers, and else say why not."""
    samples = samples and config.rollout.engine == "offbeat"
    if config.speed.path == "auto":
        reason = _fault(_tuned_fault, policy, config, samples)
        if reason is None:
            return
        policy.untune()
        log.warning("Taking the plain path, which is slower, because %s.", reason)
    if samples and (reason := _fault(_decoding_fault, policy, config)):
        raise InputError(f"The model {config.model} cannot be used, even on the plain path: {reason}.")


def _fault(check: Any, policy: Policy, *arguments: Any) -> str | None:
    try:
        return check(policy, *arguments)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"a trial pass raised {type(error).__name__} ({str(error).partition(chr(10))[0]})"
    finally:
        policy.release()
        policy.drop_gradients()


def _targets(policy: Policy) -> list[TrainSample]:
    """Two branches and an unrelated sequence: anything that leaks along the row shows in the later ones."""
    ids = [index % policy.architecture.vocab_size for index in range(11, 200, 7)]
    return [
        TrainSample(ids[:9], ids[9:13]),
        TrainSample(ids[:9], ids[13:17]),
        TrainSample(ids[17:22], ids[22:]),
    ]


def _tuned_fault(policy: Policy, config: Config, samples: bool) -> str | None:
    if policy.device.type == "mps":
        return "the tuned one does not run on mps"
    if reason := _beyond_a_short_test(policy.architecture):
        return reason
    with torch.no_grad():
        if not _same_last_step(policy):
            return "this model changes its logits in a way that the tuned one does not know"
    expected = _logits_and_gradient(policy)
    policy.tune()
    found, tolerance = _logits_and_gradient(policy), _TOLERANCE[policy.dtype]
    if not _relative_error(found[0], expected[0]) < tolerance:
        return "the tuned one does not reproduce this model's logits"
    if policy.trainable and not _relative_error(found[1], expected[1]) < 4 * tolerance:
        return "the tuned one does not reproduce this model's gradient"
    return _decoding_fault(policy, config) if samples else None


def _logits_and_gradient(policy: Policy) -> tuple[Tensor, Tensor]:
    """The gradient is a few thousand of each parameter's entries, so that two of them fit in memory."""
    targets = _targets(policy)
    with torch.set_grad_enabled(policy.trainable):
        readout = policy.read(targets)
        logits = readout.logits(readout.states)
    if not policy.trainable:
        return logits, torch.zeros(0)
    policy.zero_gradients()
    ids = torch.tensor([token for target in targets for token in target.token_ids], device=policy.device)
    torch.nn.functional.cross_entropy(logits, ids).backward()
    gradients = (gathered(p.grad).flatten() for p in policy.parameters.values() if p.grad is not None)
    return logits.detach(), torch.cat(
        [gradient[:: len(gradient) // 4099 + 1].clone() for gradient in gradients]
    )


@torch.no_grad()
def _decoding_fault(policy: Policy, config: Config) -> str | None:
    """Sample a few tokens, and score them again as the learner will."""
    requests = [Request(target.prompt_ids, [0, 1], 5, 1.0) for target in _targets(policy)[1:]]
    pairs = zip(requests, make_sampler(policy, config).sample(requests), strict=True)
    targets = [TrainSample(r.prompt_ids, s.token_ids, s.logprobs) for r, group in pairs for s in group]
    readout = policy.read(targets)
    logits = readout.logits(readout.states).cpu()
    ids = torch.tensor([token for target in targets for token in target.token_ids])
    sampled = torch.tensor([value for target in targets for value in target.old_logprobs or ()])
    gap = float((logits.log_softmax(-1)[range(len(ids)), ids] - sampled).abs().mean())
    if not gap < _TOLERANCE[policy.dtype] * float(logits.nan_to_num(neginf=0).std(-1).mean()) + 1e-5:
        return f"its log-probs differ by {gap:.2g} a token between sampling and learning"
    return None


def _beyond_a_short_test(architecture: Any) -> str | None:
    """Features that only show on long sequences, or too faintly in bf16."""
    kinds = set(getattr(architecture, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        return f"this model has {min(kinds)} layers"
    rope = str(getattr(architecture, "rope_parameters", ""))
    if "'dynamic'" in rope or "'longrope'" in rope:
        return "this model's positions depend on the sequence's length"
    for name in ("attention_chunk_size", "index_topk", "keep_window_size", "mamba_d_state", "lru_width"):
        if getattr(architecture, name, None):
            return f"this model uses {name}"
    return None


def _same_last_step(policy: Any) -> bool:
    """Swap in large raw logits, since a soft cap hardly moves ordinary ones."""
    raw = []

    def enlarge(module: Any, inputs: Any, output: Tensor) -> Tensor:
        raw.append(torch.linspace(-90, 90, output.shape[-1]).to(output).expand_as(output))
        return raw[0].clone()

    with policy.model.get_output_embeddings().register_forward_hook(enlarge):
        expected = policy.read_plain([TrainSample([0], [0])]).states.float()
    return _relative_error(policy.after_head(raw[0][0].float()), expected) < 1e-2


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
