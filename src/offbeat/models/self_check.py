"""At start-up, decide whether the tuned path gives this model's own numbers."""

from typing import Any

import torch
from torch import Tensor

from offbeat.models import attention
from offbeat.models.hardware import is_out_of_memory
from offbeat.records import Target


def why_not_tuned(policy: Any) -> str | None:
    """Switch the policy to our attention, and say what is wrong with that, if anything."""
    if policy.device.type == "mps":
        return "the tuned one does not run on mps"
    if reason := _beyond_a_short_test(policy.architecture):
        return reason
    # Two branches and an unrelated sequence: anything that leaks along the row shows in the later ones.
    ids = [index % policy.architecture.vocab_size for index in range(11, 100, 7)]
    targets = [Target(ids[:3], ids[3:6]), Target(ids[:3], ids[6:9]), Target(ids[9:11], ids[11:])]
    try:
        with torch.no_grad():
            expected = policy.read_plain(targets).states.float()
            if not _same_last_step(policy):
                return "this model changes its logits in a way that the tuned one does not know"
            policy.model.config._attn_implementation = attention.NAME
            found = policy.logits(policy.read_packed(targets).states)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"the tuned one cannot run this model ({str(error).partition(chr(10))[0]})"
    tolerance = 1e-4 if policy.dtype == torch.float32 else 5e-2
    if not _relative_error(found, expected) < tolerance:
        return "the tuned one does not reproduce this model's logits"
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
        expected = policy.read_plain([Target([0], [0])]).states.float()
    return _relative_error(policy.after_head(raw[0][0].float()), expected) < 1e-2


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
