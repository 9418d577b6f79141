"""Offers the GPU kernels as functions of torch tensors. None of them waits for the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from offbeat.kernels.gpu import logits, paged_attention, row_attention

Numbers = tuple[float, int, float]  # a layer's scaling, window and soft cap
_MOST_SPLITS, _MERGED_ROWS, _SPAN = 16, 16, 4096


def _padded(size: int) -> int:
    return max(next_power_of_2(size), 16)  # the least side of a product


def _settings(query: Tensor, key_heads: int, value_size: int, numbers: Numbers) -> dict[str, Any]:
    return dict(zip(("scaling", "window", "CAP"), numbers, strict=True)) | {
        "HEADS": query.shape[1],
        "KEY_HEADS": key_heads,
        "SIZE": query.shape[2],
        "PADDED": _padded(query.shape[2]),
        "VALUE_SIZE": value_size,
        "VALUE_PADDED": _padded(value_size),
    }


def tile_size(query: Tensor, value: Tensor) -> int:
    """Choose how many rows attend together, so that their tiles fit in the 99 KiB that any GPU since Ampere has."""
    widest = _padded(max(query.shape[-1], value.shape[-1]))
    return min(max((8192 if query.dtype == torch.bfloat16 else 2048) // widest, 16), 64)


def _stages(query: Tensor, value: Tensor) -> int:
    """Choose how many tiles are on their way from memory at once."""
    return 2 if max(query.shape[-1], value.shape[-1]) * query.itemsize <= 512 else 1


def paged_tile_tokens(query: Tensor, value: Tensor) -> int:
    """Give the most tokens that a tile of `attend_paged` may have."""
    return max(tile_size(query, value) // (query.shape[1] // value.shape[1]), 1)


def attend_paged(
    query: Tensor,
    cache: list[Tensor],
    step: tuple[Tensor, Tensor, Tensor],
    starts: Tensor | None,
    numbers: Numbers,
    sinks: Tensor | None,
) -> Tensor:
    """Attend over the cache. `step` has positions, owners and tables, and `starts` is None if it only decodes."""
    (tokens, heads, _), (_, key_heads, block, value_size) = query.shape, cache[1].shape
    out = query.new_empty(tokens, heads, value_size)
    inputs, width = (query.contiguous(), *cache, sinks, *step, starts), step[2].shape[1]
    settings = _settings(query, key_heads, value_size, numbers)
    settings |= {"BLOCK": block, "num_stages": _stages(query, cache[1])}
    if starts is not None:
        rows = max(tile_size(query, cache[1]), _padded(heads // key_heads))
        paged_attention.attend[len(starts) - 1, key_heads, 1](
            *inputs, out, None, width, ROWS=rows, **settings
        )
        return out
    processors = torch.cuda.get_device_properties(query.device).multi_processor_count
    splits = min(cdiv(4 * processors, tokens * key_heads), _MOST_SPLITS)
    lse = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    parts = lse.new_empty(*lse.shape, value_size)
    paged_attention.attend[tokens, key_heads, splits](
        *inputs, parts, lse, width, ROWS=_padded(heads // key_heads), **settings
    )
    paged_attention.merge[(cdiv(tokens * heads, _MERGED_ROWS),)](
        parts, lse, out, tokens * heads, splits, value_size, _padded(value_size), _MERGED_ROWS
    )
    return out


class RowTiles(NamedTuple):
    """These int32 tensors describe a packed row, as `row_attention.py` explains."""

    positions: Tensor
    ends: Tensor
    key_starts: Tensor
    key_tiles: Tensor  # that each tile of queries sees
    query_starts: Tensor
    query_tiles: Tensor  # that see each tile of keys


class _RowAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        row: RowTiles,
        numbers: Numbers,
    ) -> Tensor:
        (tokens, heads, _), tile = query.shape, tile_size(query, value)
        ctx.row, ctx.grid = row, (cdiv(tokens, tile), heads)
        ctx.settings = _settings(query, key.shape[1], value.shape[2], numbers)
        ctx.settings |= {"tokens": tokens, "TILE": tile, "num_stages": _stages(query, value)}
        out = query.new_empty(tokens, heads, value.shape[2])
        lse = query.new_empty(heads, ctx.grid[0] * tile, dtype=torch.float32)
        row_attention.forward[ctx.grid](query, key, value, sinks, out, lse, *row[:4], **ctx.settings)
        ctx.save_for_backward(query, key, value, sinks, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, lse = ctx.saved_tensors
        row, gradient = ctx.row, gradient.contiguous()
        deltas, for_query = torch.empty_like(lse), torch.empty_like(query)
        row_attention.query_backward[ctx.grid](
            query, key, value, out, gradient, lse, deltas, for_query, *row[:4], **ctx.settings
        )
        by_head = lse.new_empty(query.shape), lse.new_empty(out.shape)
        row_attention.key_backward[ctx.grid](
            query, key, value, gradient, lse, deltas, *by_head, *row[:2], *row[4:], **ctx.settings
        )
        for_key, for_value = (part.unflatten(1, (key.shape[1], -1)).sum(2).to(key.dtype) for part in by_head)
        for_sinks = None if sinks is None else -((sinks[:, None] - lse).exp() * deltas).sum(1)
        return for_query, for_key, for_value, for_sinks, None, None


def attend_row(
    query: Tensor, key: Tensor, value: Tensor, row: RowTiles, numbers: Numbers, sinks: Tensor | None
) -> Tensor:
    """Attend over a packed row, whose tiles must have `tile_size` tokens. The result has a gradient."""
    return _RowAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), sinks, row, numbers)


def draw(rows: Tensor, settings: Tensor) -> Tensor:
    """Turn [rows, vocabulary] logits and [rows, 2] temperatures and uniforms into [rows, 2] tokens and log-probs."""
    out, vocabulary = torch.empty_like(settings), rows.shape[1]
    spans = _padded(cdiv(vocabulary, _SPAN))
    logits.draw[(len(rows),)](rows.contiguous(), settings, out, vocabulary, _SPAN, spans, num_warps=8)
    return out
