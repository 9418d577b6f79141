"""Offers the kernels as functions of torch tensors."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from offbeat.kernels import delta_rule, layers, linear, logits, row_attention
from offbeat.kernels.simd import LANES


def array(tensor: Tensor) -> np.ndarray:
    """View a tensor as a contiguous array, with bf16 as uint16. Only a strided one is copied."""
    return view(tensor.detach().contiguous())


def view(tensor: Tensor) -> np.ndarray:
    """View a contiguous tensor that has no gradient as an array, with bf16 as uint16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _rows(tensor: Tensor) -> np.ndarray:
    return array(tensor).reshape(-1, tensor.shape[-1])


def _empty(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(like.shape, dtype=dtype or like.dtype)


def scratch(*shape: int) -> np.ndarray:
    """Make working room for each thread, on whole cache lines."""
    return torch.empty(torch.get_num_threads(), *shape).numpy()


def fits_linear(weight: Tensor) -> bool:
    columns, size = weight.shape
    return weight.dtype == torch.float32 and columns % linear.COLUMNS == 0 and size % linear.WIDTH == 0


def linear_with(weights: list[Tensor], bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Give the linear layer whose weights are these, stacked. They are not copied."""
    # Empty arrays fill the tuple up to q, k and v's length, since each length would be compiled apart.
    arrays, columns = (
        tuple(map(array, weights + [weights[0][:0]] * (3 - len(weights)))),
        sum(map(len, weights)),
    )

    def forward(inputs: Tensor) -> Tensor:
        rows = _rows(inputs.float())
        out = np.empty((len(rows), columns), np.float32)
        linear.linear(-(-len(rows) // linear.ROWS) * (columns // linear.COLUMNS), rows, arrays, out)
        result = torch.from_numpy(out.reshape(*inputs.shape[:-1], columns))
        return result if bias is None else result.add_(bias)

    return forward


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    layers.rms_norm(x.numel() // len(weight), _rows(x), array(weight), eps, _rows(out := _empty(x, dtype)))
    return out


def rms_norm_backward(x: Tensor, weight: Tensor, eps: float, gradient: Tensor) -> tuple[Tensor, Tensor]:
    tasks = -(-x.numel() // (len(weight) * layers.ROWS_PER_TASK))
    for_x, sums = _empty(x), torch.zeros(tasks, len(weight))
    layers.rms_norm_backward(tasks, _rows(x), array(weight), eps, _rows(gradient), _rows(for_x), array(sums))
    return for_x, sums.sum(0)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    layers.swiglu(gate.numel() // gate.shape[-1], _rows(gate), _rows(up), _rows(out := _empty(gate)))
    return out


def swiglu_backward(gate: Tensor, up: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    results = _empty(gate), _empty(up)
    layers.swiglu_backward(gate.numel() // gate.shape[-1], *map(_rows, (gate, up, gradient, *results)))
    return results


def rotary(x: Tensor, cos: Tensor, sin: Tensor, sign: float, dtype: torch.dtype) -> Tensor:
    layers.rotary(len(x), array(x), array(cos), array(sin), sign, array(out := _empty(x, dtype)))
    return out


def add_into(total: Tensor, addend: Tensor) -> None:
    tasks = -(-total.numel() // layers.WEIGHTS_PER_TASK)
    layers.add_into(tasks, array(total.view(-1)), array(addend).reshape(-1))


def dither(bits: Tensor, noise: Tensor, out: Tensor) -> None:
    layers.dither(-(-len(bits) // len(noise)), array(bits), array(noise), array(out))


def draw(rows: Tensor, temperatures: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    results = np.empty(len(rows), np.int32), np.empty(len(rows), np.float32)
    room = scratch(-(-rows.shape[1] // logits.SPAN)), scratch(logits.SPAN)
    logits.draw(len(rows), array(rows), (temperatures, uniforms), room, *results)
    return results


def log_sum_exp(rows: Tensor) -> Tensor:
    logits.log_sum_exp(len(rows), array(rows), array(out := torch.empty(len(rows))))
    return out


def logprob_backward(rows: Tensor, ids: Tensor, normalisers: Tensor, gradient: Tensor) -> Tensor:
    logits.logprob_backward(len(rows), *map(array, (rows, ids, normalisers, gradient, out := _empty(rows))))
    return out


def paged_step(positions: np.ndarray, counts: np.ndarray, tables: np.ndarray) -> tuple[np.ndarray, ...]:
    """Give a step as the paged kernels take it: each token's position and sequence, and the block tables."""
    return positions, np.repeat(np.arange(len(counts)), counts), np.ascontiguousarray(tables)


def paged_scratch(step: tuple, group: int, size: int, value_size: int) -> tuple[np.ndarray, ...]:
    return (
        scratch(group, size),
        scratch(group, step[2].shape[1] * LANES),
        scratch(group, value_size),
        scratch(2, size),
    )


def advance_states(inputs: tuple, slots: np.ndarray, counts: np.ndarray, states: Tensor) -> Tensor:
    """Apply the gated delta rule to sequences of `counts` tokens, whose states lie in `slots`."""
    query, key, value, decay, rate = inputs
    arrays, step = (
        tuple(map(array, (query, key, value, decay.exp(), rate))),
        (slots, np.r_[0, counts.cumsum()]),
    )
    work, out = scratch(value.shape[2]), _empty(value)
    delta_rule.advance(len(slots) * key.shape[1], arrays, step, view(states), work, view(out))
    return out


def _row_inputs(query: Tensor, key: Tensor, value: Tensor, row: tuple, scaling: float) -> tuple:
    by_head = (
        part.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format) for part in (key, value)
    )
    size, width = key.shape[2], value.shape[2]
    shapes = [
        (size, LANES),
        (width, LANES),
        (LANES, LANES),
        (3, LANES),
        (size, LANES),
        (LANES, size),
        (LANES, width),
    ]
    return (
        (array(query), *map(array, by_head)),
        row,
        scaling,
        tuple(scratch(*s) for s in [*shapes, (LANES, LANES)]),
    )


def attend_row(
    query: Tensor, key: Tensor, value: Tensor, row: tuple, scaling: float
) -> tuple[Tensor, Tensor]:
    """Attend over a row, given its padded positions, each token's end, each tile's last end, and the window."""
    out, lse = query.new_empty(*query.shape[:2], value.shape[2]), torch.zeros(query.shape[1], len(row[0]))
    inputs = _row_inputs(query, key, value, row, scaling)
    row_attention.forward(query.shape[1] * len(row[2]), *inputs, array(out), array(lse))
    return out, lse


def attend_row_backward(qkv: tuple, row: tuple, scaling: float, saved: tuple) -> tuple[Tensor, ...]:
    """Return the gradients of q, k and v. `saved` holds the output, its gradient and the log-sum-exps."""
    query, key, value = qkv
    shares = -(-2 * torch.get_num_threads() // key.shape[1])
    for_query, sums = (
        _empty(query),
        [torch.zeros(shares, *part.transpose(0, 1).shape) for part in (key, value)],
    )
    inputs = _row_inputs(query, key, value, row, scaling)
    row_attention.backward(
        shares * key.shape[1], *inputs, tuple(map(array, saved)), tuple(map(array, (for_query, *sums)))
    )
    return for_query, *(part.sum(0).transpose(0, 1).to(key.dtype) for part in sums)
