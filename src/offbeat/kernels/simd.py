"""Gives kernels their arithmetic: bf16, a fast exp, and small matrix products in vector registers.

A bf16 array arrives as uint16. LLVM fits the vectors to whatever instructions the CPU has.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload

from offbeat.kernels.launch import inline

Array = Any  # a numpy array, inside compiled code
f32 = np.float32
LANES = 32  # columns of a tile
_ROWS = 4 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 3  # so that a tile fits the registers
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


@intrinsic
def from_bits(typing: Any, bits: Any) -> Any:
    return numba.float32(numba.int32), lambda context, builder, signature, values: builder.bitcast(
        values[0], _FLOAT
    )


@intrinsic
def to_bits(typing: Any, value: Any) -> Any:
    return numba.int32(numba.float32), lambda context, builder, signature, values: builder.bitcast(
        values[0], _INT
    )


def wide(value: Any) -> Any:
    """Read an fp32 or bf16 number as fp32."""


def like(array: Array, value: Any) -> Any:
    """Round an fp32 number to the nearest one that the array can hold."""


@overload(wide, jit_options={"forceinline": True})
def _wide(value):  # type: ignore[no-untyped-def]
    forms = {numba.uint16: lambda value: from_bits(np.int32(value << 16)), numba.float32: lambda value: value}
    return forms.get(value)  # any other type is an error


@overload(like, jit_options={"forceinline": True})
def _like(array, value):  # type: ignore[no-untyped-def]
    if array.dtype == numba.float32:
        return lambda array, value: value
    return lambda array, value: np.uint16(
        np.int32(to_bits(value) + 0x7FFF + (to_bits(value) >> 16 & 1)) >> 16
    )


@inline
def exp(x: Any) -> Any:
    """Compute eˣ for x ≤ 88 to within 3e-7 of itself, as 2ⁿ times a polynomial. Below −87 it is 0."""
    y = max(x, f32(-87)) * f32(1.4426950409)
    n = np.rint(y)
    f = y - n
    p = f32(0.0096784195) + f * f32(0.0013400432)
    p = f32(1) + f * (f32(0.6931469700) + f * (f32(0.2402212024) + f * (f32(0.0555071327) + f * p)))
    return from_bits(np.int32(to_bits(p) + np.int32(np.int32(n) << 23))) if x > f32(-87) else f32(0)


@intrinsic
def larger(typing: Any, first: Any, second: Any) -> Any:
    """Take the maximum in a way that LLVM turns into a vector reduction."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_FLOAT, [_FLOAT] * 2), "llvm.maxnum.f32"
        )
        return builder.call(function, values, fastmath=("nnan", "nsz"))

    return numba.float32(numba.float32, numba.float32), generate


@inline
def product(out: Array, a: Array, b: Array, add: bool, ahead: Any = 0) -> None:
    """Set or add to out the product a @ b. Rows of out and b are contiguous, and only b may be bf16.

    The next product's b lies `ahead` bytes after this one.
    """
    rows, whole = out.shape[0], out.shape[1] // LANES * LANES
    for j in range(0, whole, LANES):
        for i in range(0, rows, _ROWS):
            if rows - i >= _ROWS:
                _tile(_ROWS, out, a, b, i, j, add, ahead)
            elif rows - i == 3:
                _tile(3, out, a, b, i, j, add, ahead)
            elif rows - i == 2:
                _tile(2, out, a, b, i, j, add, ahead)
            else:
                _tile(1, out, a, b, i, j, add, ahead)
    for j in range(whole, out.shape[1]):
        for i in range(rows):
            total = out[i, j] if add else f32(0)
            for k in range(a.shape[1]):
                total += a[i, k] * wide(b[k, j])
            out[i, j] = total


@intrinsic(prefer_literal=True)
def _tile(typing: Any, rows: Any, out: Any, a: Any, b: Any, i: Any, j: Any, add: Any, ahead: Any) -> Any:
    """Compute `rows` × LANES of a product from (i, j) on, with its sums in registers."""
    half, whole = ir.VectorType(_FLOAT, LANES // 2), ir.VectorType(_FLOAT, LANES)
    pairs, first, second = (
        ir.VectorType(_INT, LANES // 2),
        list(range(LANES // 2)),
        list(range(LANES // 2, LANES)),
    )

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arrays = [
            context.make_array(kind)(context, builder, v)
            for kind, v in zip((out, a, b), values[1:4], strict=True)
        ]
        top, left, flags = values[4], values[5], ("contract",)

        def at(which: int, row: Any, column: Any, kind: Any) -> Any:
            strides = cgutils.unpack_tuple(builder, arrays[which].strides)
            offset = builder.add(builder.mul(row, strides[0]), builder.mul(column, strides[1]))
            return cgutils.pointer_add(builder, arrays[which].data, offset, kind.as_pointer())

        def shuffle(x: Any, y: Any, order: list[int]) -> Any:
            return builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(_INT, len(order)), order))

        fetch_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        prefetch = cgutils.get_or_insert_function(builder.module, fetch_type, "llvm.prefetch.p0")
        lines = [builder.add(top, top.type(row)) for row in range(rows.literal_value)]
        sums = [[cgutils.alloca_once_value(builder, half(None)) for _ in range(2)] for _ in lines]
        with cgutils.for_range(builder, cgutils.unpack_tuple(builder, arrays[1].shape)[1]) as loop:
            if b.dtype == numba.uint16:  # a shift gives the even columns, and a mask the odd ones
                bits = builder.load(at(2, loop.index, left, pairs), align=2)
                parts = (
                    builder.shl(bits, pairs([16] * len(first))),
                    builder.and_(bits, pairs([-65536] * len(first))),
                )
                columns = [builder.bitcast(part, half) for part in parts]
            else:
                both = builder.load(at(2, loop.index, left, whole), align=4)
                columns = [shuffle(both, both, order) for order in (first, second)]
            # Fetch the same place of the matrix that comes next, which would otherwise be waited for.
            for line_start in range(0, LANES * b.dtype.bitwidth // 8, 64):
                ahead = cgutils.pointer_add(
                    builder,
                    at(2, loop.index, left, _INT),
                    builder.add(values[7], top.type(line_start)),
                    cgutils.voidptr_t,
                )
                builder.call(prefetch, [ahead, _INT(0), _INT(2), _INT(1)])
            for line, totals in zip(lines, sums, strict=True):
                factor = builder.insert_element(
                    half(None), builder.load(at(1, line, loop.index, _FLOAT)), _INT(0)
                )
                for total, column in zip(totals, columns, strict=True):
                    term = builder.fmul(shuffle(factor, factor, [0] * len(first)), column, flags=flags)
                    builder.store(builder.fadd(builder.load(total), term, flags=flags), total)
        interleaved = [lane for pair in zip(first, second, strict=True) for lane in pair]
        order = interleaved if b.dtype == numba.uint16 else first + second
        for line, totals in zip(lines, sums, strict=True):
            result, place = (
                shuffle(builder.load(totals[0]), builder.load(totals[1]), order),
                at(0, line, left, whole),
            )
            added = builder.fadd(builder.load(place, align=4), result)
            builder.store(builder.select(values[6], added, result), place, align=4)
        return context.get_dummy_value()

    return numba.void(rows, out, a, b, numba.int64, numba.int64, numba.boolean, numba.int64), generate
