"""Computes causal convolutions and the gated delta rule in torch, over tokens that each name the one before them.

A state passes only from a token to those that follow it, so sequences can lie end to end, or branch from a
shared prompt, and nothing leaks between them. All of it is in fp32.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offbeat.models.hardware import upload

CHUNK = 64  # tokens that the delta rule takes as one set of matrix products


class DeltaInputs(NamedTuple):
    """For each token and head, S ← e^decay · S, then S ← S + rate · key ⊗ (value − key S). The output is query S."""

    query: Tensor  # [tokens, heads, key size]
    key: Tensor
    value: Tensor  # [tokens, heads, value size]
    decay: Tensor  # [tokens, heads]
    rate: Tensor


class _Chunks(NamedTuple):
    """Chunks are sorted into levels, and each one continues a chunk of the level before."""

    tokens: Tensor  # [chunks, length], padded with the index after the last token
    places: Tensor  # where each token lies in `tokens`, flattened
    sizes: list[int]  # of the levels
    parents: tuple[
        Tensor, ...
    ]  # by level: an index into the level before, or at first into the stored states
    roots: tuple[Tensor, ...]  # by level: the stored state from which each chunk descends


class Forest:
    def __init__(self, parents: np.ndarray, device: torch.device) -> None:
        """Token t follows the token `parents[t]`. A negative number, −1 − s, means that it follows stored state s."""
        self.parents, self.device, self._taps = parents, device, dict[int, Tensor]()

    def taps(self, width: int) -> Tensor:
        """Give the [width, tokens] inputs of a convolution, oldest first, among stored inputs and then the tokens'."""
        if width not in self._taps:
            stored = -self.parents.min() * (width - 1)
            before = np.where(self.parents < 0, -self.parents * (width - 1) - 1, self.parents + stored)
            previous, taps = np.r_[np.arange(stored) - 1, before], [np.arange(len(before)) + stored]
            while len(taps) < width:
                taps.insert(0, previous[taps[0]])
            (self._taps[width],) = upload(self.device, np.stack(taps))
        return self._taps[width]

    def _cut(self, longest: int) -> tuple[np.ndarray, ...]:
        """Cut the tokens into chunks, and give by level their starts, lengths, parents, roots and number."""
        parents, count = self.parents, len(self.parents)
        jumps = np.flatnonzero((parents != np.arange(count) - 1) | (parents < 0))
        # A branch needs the state at the token that it leaves from, so a chunk ends there too.
        cuts = np.unique(np.r_[jumps, parents[jumps].clip(-1) + 1, count])
        starts = np.concatenate([np.arange(*run, longest) for run in itertools.pairwise(cuts)])
        lengths, follows = np.diff(starts, append=count), parents[starts]
        above = np.searchsorted(starts, follows, "right") - 1
        levels, roots = np.zeros_like(starts), -1 - follows
        for chunk in np.flatnonzero(follows >= 0):
            levels[chunk], roots[chunk] = levels[above[chunk]] + 1, roots[above[chunk]]
        order, sizes = levels.argsort(kind="stable"), np.bincount(levels)
        in_level = order.argsort() - (sizes.cumsum() - sizes)[levels]
        sources = np.where(follows < 0, roots, in_level[above])
        return starts[order], lengths[order], sources[order], roots[order], sizes

    @functools.cached_property
    def runs(self) -> tuple[list[list[Tensor]], Tensor]:
        """Give each level's tokens, the bounds of its unbranched runs and their parents, and each token's place."""
        starts, lengths, parents, _, sizes = self._cut(len(self.parents))
        tokens, levels = [], []
        for own in np.split(np.arange(len(starts)), sizes.cumsum()[:-1]):
            tokens.append(np.concatenate([np.arange(starts[run], starts[run] + lengths[run]) for run in own]))
            levels.append(upload(self.device, tokens[-1], np.r_[0, lengths[own].cumsum()], parents[own]))
        return levels, upload(self.device, np.concatenate(tokens).argsort())[0]

    @functools.cached_property
    def chunks(self) -> _Chunks:
        (starts, lengths, parents, roots, sizes), count = self._cut(CHUNK), len(self.parents)
        offsets = np.arange(lengths.max())
        tokens = np.where(offsets < lengths[:, None], starts[:, None] + offsets, count)
        arrays = tokens, tokens.flatten().argsort()[:count], parents, roots
        padded, places, *by_chunk = upload(self.device, *arrays)
        return _Chunks(padded, places, sizes.tolist(), *(part.split(sizes.tolist()) for part in by_chunk))


def convolve(taps: list[Tensor], weight: Tensor) -> Tensor:
    """Weigh each [tokens, channels] tap by its column of the [channels, width] weight, and add them up."""
    first, *columns = weight.float().T.contiguous()
    total = taps[0] * first
    for tap, column in zip(taps[1:], columns, strict=True):
        total = total.addcmul_(tap, column)
    return total


def delta_step(inputs: DeltaInputs, states: Tensor) -> Tensor:
    """Advance [tokens, heads, key size, value size] states in place by one token each, and return the outputs."""
    query, key, value, decay, rate = inputs
    states *= decay.exp()[..., None, None]
    surprise = value[:, :, None] - key[:, :, None] @ states
    states.addcmul_((key * rate[..., None])[..., None], surprise)
    return (query[:, :, None] @ states)[:, :, 0]


def delta_rule(inputs: DeltaInputs, forest: Forest, stored: Tensor | None = None) -> Tensor:
    """Return the outputs of all tokens. States start from zero, or from `stored`, which is then advanced in place.

    Within a chunk, what each token writes depends linearly on what the earlier ones wrote, so one triangular
    system gives all of it. Only the state between chunks needs a loop.
    """
    chunks = forest.chunks
    # Each is [chunks, heads, length, …]. The padding has no decay and a rate of 0, so it changes no state.
    query, key, value, decay, rate = (
        torch.cat([part, torch.zeros_like(part[:1])])
        .index_select(0, chunks.tokens.flatten())
        .unflatten(0, chunks.tokens.shape)
        .transpose(1, 2)
        .contiguous()
        for part in inputs
    )
    decay = decay.cumsum(-1)[..., None]
    identity = torch.eye(key.shape[2], device=key.device)
    between = (
        (decay - decay.mT).tril().exp().tril()
    )  # how much of each token's writing reaches each later one
    overlap = key @ key.mT * between * rate[..., None]
    solve = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True)
    parts = solve * rate[:, :, None], query @ key.mT * between, query, key, value, decay
    states, outputs = stored, []
    for parents, roots, *level in zip(
        chunks.parents, chunks.roots, *(part.split(chunks.sizes) for part in parts), strict=True
    ):
        output, states = _advance(None if states is None else states.index_select(0, parents), *level)
        outputs.append(output)
        if stored is not None:
            stored[roots] = states
    return torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)


def _advance(states: Tensor | None, solve: Tensor, reads: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Take chunks from their first states, or from zero, to their outputs and their last states."""
    query, key, value, decay = inputs
    kept, last = decay.exp(), decay[:, :, -1:]
    written = solve @ (value if states is None else value - kept * (key @ states))
    output, added = reads @ written, key.mT @ (written * (last - decay).exp())
    if states is None:
        return output, added
    return output + kept * (query @ states), torch.addcmul(added, states, last.exp())
