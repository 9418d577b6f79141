"""Draws next tokens and finds stop texts. Our two engines share this, so they draw alike."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat import kernels
from offbeat.errors import RunError
from offbeat.models.hardware import upload
from offbeat.samples import TopLogprobs, Truncation

log = logging.getLogger("offbeat")


def draw(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Draw tokens with their log-probs by inverting the CDF at uniforms in (0, 1], which needs no sort.

    Logits [0, 1] at temperature 0.5 give token 1, with log-prob −0.1269, for any uniform above 0.1192.
    """
    greedy = temperatures == 0
    top, best = logits.max(-1, keepdim=True)
    scaled = (logits - top).div_(temperatures.masked_fill(greedy, 1.0)[:, None])
    cumulative = scaled.exp().cumsum_(-1)
    total = cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * total).clamp_(max=logits.shape[1] - 1)
    tokens = torch.where(greedy[:, None], best, drawn)
    return tokens[:, 0], (scaled.gather(1, tokens) - total.log())[:, 0]


def uniforms_of(seed: int, count: int, skipped: int = 0) -> np.ndarray:
    """Give the random number of each of a completion's tokens, so that no batch can change its draws."""
    return (1.0 - np.random.default_rng(seed).random(skipped + count)[skipped:]).astype(np.float32)


def surely_drawn(logprobs: np.ndarray, temperature: float, uniforms: np.ndarray) -> np.ndarray:
    """Tell where other uniforms are sure to draw the tokens that were drawn with these log-probs.

    Wherever a token of probability 0.9 lies in the CDF, it covers 0.1 to 0.9. The margin is for rounding.
    """
    return (temperature == 0) | (np.abs(uniforms - 0.5) < np.exp(logprobs) - 0.5 - 1e-3)


def _draw_chunk(logits: Tensor, temperatures: np.ndarray, uniforms: np.ndarray, fused: bool) -> Tensor:
    """Give [rows, 2] tokens and log-probs on the logits' device. fp32 holds any id below 2²⁴."""
    if fused and (ops := kernels.on(logits.device)):
        return torch.from_numpy(np.stack(ops.draw(logits, temperatures, uniforms), 1, dtype=np.float32))
    (settings,) = upload(logits.device, np.stack([temperatures, uniforms], 1))
    if fused and logits.is_cuda:
        from offbeat.kernels.gpu import ops as gpu_ops

        return gpu_ops.draw(logits, settings)
    return torch.stack([part.float() for part in draw(logits.float(), *settings.T)], 1)


def sample_tokens(
    chunks: Iterable[Tensor], temperatures: np.ndarray, uniforms: np.ndarray, fused: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Draw from chunks of logits where they lie, and bring all tokens and log-probs to the host in one transfer."""
    drawn, end = [], 0
    for logits in chunks:
        rows = slice(end, end := end + len(logits))
        drawn.append(_draw_chunk(logits, temperatures[rows], uniforms[rows], fused))
        del logits  # before the next chunk is computed
    tokens, logprobs = torch.cat(drawn).cpu().numpy().T if drawn else np.zeros((2, 0), np.float32)
    if not np.isfinite(logprobs).all():
        raise RunError("The model's logits are not finite. Lower optim.lr, or try dtype=float32.")
    return tokens.astype(np.int32), logprobs


def truncate(logits: Tensor, temperatures: Tensor, rule: Truncation) -> tuple[Tensor, Tensor]:
    """Give the likeliest tokens' logits, in falling order and with −∞ where the rule drops one, and their ids.

    Of probabilities (.5, .3, .2), each of top_k 2, top_p 0.7 and min_p 0.5 keeps the first two.
    """
    values, ids = logits.float().topk(min(rule.top_k or logits.shape[1], logits.shape[1]))
    probabilities = (values / temperatures.masked_fill(temperatures == 0, 1.0)[:, None]).softmax(-1)
    dropped = probabilities < (rule.min_p or 0) * probabilities[:, :1]
    if rule.top_p is not None:
        dropped[:, 1:] |= probabilities.cumsum(-1)[:, :-1] >= rule.top_p
    return values.masked_fill(dropped, -torch.inf), ids


def sample_truncated(
    logits: Tensor, temperatures: np.ndarray, uniforms: np.ndarray, rule: Truncation
) -> tuple[np.ndarray, np.ndarray, list[list[int]]]:
    """Draw among each row's candidates. They are returned too, unless no `top_k` bounds them."""
    values, ids = truncate(logits, upload(logits.device, temperatures)[0], rule)
    places, logprobs = sample_tokens([values], temperatures, uniforms, fused=False)
    if rule.top_k is None:
        return ids[range(len(ids)), places.tolist()].cpu().numpy(), logprobs, []
    kept = ids.masked_fill(values == -torch.inf, -1).cpu().numpy()
    return kept[range(len(kept)), places], logprobs, [row[row >= 0].tolist() for row in kept]


def top_logprobs(
    logits: Tensor, temperatures: np.ndarray, count: int, rule: Truncation | None
) -> list[TopLogprobs]:
    """List each row's likeliest tokens in the distribution that is drawn from, with none of probability 0."""
    (scale,) = upload(logits.device, np.where(temperatures == 0, np.float32(1), temperatures))
    values, ids = truncate(logits, scale, rule) if rule else (logits.float(), None)
    logprobs, places = (values / scale[:, None]).log_softmax(-1).topk(min(count, values.shape[1]))
    rows = zip((places if ids is None else ids.gather(1, places)).tolist(), logprobs.tolist(), strict=True)
    return [[pair for pair in zip(*row, strict=True) if pair[1] > -np.inf] for row in rows]


def reached_stop(tokenizer: Any, token_ids: Any, stop: tuple[str, ...]) -> bool:
    if not stop:
        return False
    # A token holds at least a byte, and a tokenizer may drop the first one's leading space.
    tail = tokenizer.decode(token_ids[-max(len(text.encode()) for text in stop) - 1 :])
    return any(text in tail for text in stop)


def halved(sequences: int) -> int:
    """Give the batch size to try after running out of memory."""
    if sequences == 1:
        raise RunError("Out of memory while sampling one completion. Lower rollout.max_tokens.")
    log.warning("Out of memory while sampling; halving the batch to %d sequences.", sequences // 2)
    return sequences // 2
