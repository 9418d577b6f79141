"""This kernel multiplies by fp32 weights where they lie, for CPUs with AVX2's sixteen vector registers.

With few rows, oneDNN first waits for memory and then computes. This fetches the next weights while it computes.
Every output is summed in one fixed order, so a row gets the same bits in any batch.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from offbeat.kernels.launch import kernel
from offbeat.kernels.simd import Array

WIDTH = 8  # numbers in a vector
COLUMNS = 4  # of the output in a task. With three rows, that is twelve vectors of sums.
ROWS = 48  # in a task, which stay in the second-level cache while the weights pass
_SPAN = 1024  # inputs at a time, so that a task's weights stay in the first-level cache
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


@kernel
def linear(task: int, _: int, x: Array, weights: tuple, out: Array) -> None:
    """Set `out` to x @ weights.T, as if the weights were stacked."""
    block, tile = divmod(task, out.shape[1] // COLUMNS)
    first, last, column = block * ROWS, min((block + 1) * ROWS, len(x)), tile * COLUMNS
    which, line = 0, column
    while line >= len(weights[which]):
        which, line = which + 1, line - len(weights[which])
    weight, size = weights[which], x.shape[1]
    # The next task's weights follow these, and are fetched at an even pace over all of this task's work.
    ahead, pace = (line + COLUMNS) * size * 4, -(-COLUMNS * WIDTH * 4 // -(-(last - first) // 3))
    for start in range(0, size, _SPAN):
        count = (min(start + _SPAN, size) - start) // WIDTH
        for row in range(first, last, 3):
            place = row, column, line, start, count, ahead, pace
            if last - row >= 3:
                _dots(3, out, x, weight, place)
            elif last - row == 2:
                _dots(2, out, x, weight, place)
            else:
                _dots(1, out, x, weight, place)
            ahead += count * pace


@intrinsic(prefer_literal=True)
def _dots(typing: Any, rows: Any, out: Any, x: Any, weight: Any, place: Any) -> Any:
    """Add `count` vectors' worth of `rows` × COLUMNS dot products to `out`, which they replace if `start` is 0."""
    vector, result = ir.VectorType(_FLOAT, WIDTH), ir.VectorType(_FLOAT, COLUMNS)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        outputs, inputs, weights = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip((out, x, weight), values[1:4], strict=True)
        )
        row, column, line, start, count, ahead, pace = cgutils.unpack_tuple(builder, values[4])

        def at(array: Any, first: Any, further: int, index: Any, kind: Any) -> Any:
            width = cgutils.unpack_tuple(builder, array.shape)[1]
            offset = builder.add(builder.mul(builder.add(first, first.type(further)), width), index)
            return builder.bitcast(builder.gep(array.data, [offset]), kind.as_pointer())

        def fold(a: Any, b: Any, left: list[int], right: list[int]) -> Any:
            orders = (ir.Constant(ir.VectorType(_INT, len(one)), one) for one in (left, right))
            return builder.fadd(*(builder.shuffle_vector(a, b, order) for order in orders))

        def declare(name: str, returned: Any, *taken: Any) -> Any:
            return cgutils.get_or_insert_function(builder.module, ir.FunctionType(returned, taken), name)

        prefetch = declare("llvm.prefetch.p0", ir.VoidType(), cgutils.voidptr_t, _INT, _INT, _INT)
        fma = declare("llvm.fmuladd.v8f32", vector, vector, vector, vector)
        sums = [
            [cgutils.alloca_once_value(builder, vector(None)) for _ in range(COLUMNS)]
            for _ in range(rows.literal_value)
        ]
        with cgutils.for_range(builder, count) as loop:
            index = builder.add(start, builder.mul(loop.index, start.type(WIDTH)))
            for more in (0, 64):
                offset = builder.add(builder.add(ahead, ahead.type(more)), builder.mul(loop.index, pace))
                later = cgutils.pointer_add(builder, weights.data, offset, cgutils.voidptr_t)
                builder.call(prefetch, [later, _INT(0), _INT(2), _INT(1)])
            given = [builder.load(at(inputs, row, i, index, vector), align=4) for i in range(len(sums))]
            for j in range(COLUMNS):
                factor = builder.load(at(weights, line, j, index, vector), align=4)
                for own, totals in zip(given, sums, strict=True):
                    builder.store(builder.call(fma, [own, factor, builder.load(totals[j])]), totals[j])
        pairs = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
        for i, totals in enumerate(sums):
            a, b, c, d = map(builder.load, totals)
            halves = fold(fold(a, b, *pairs), fold(c, d, *pairs), *pairs)
            dots, target = (
                fold(halves, halves, [0, 1, 2, 3], [4, 5, 6, 7]),
                at(outputs, row, i, column, result),
            )
            added = builder.fadd(builder.load(target, align=4), dots)
            builder.store(builder.select(cgutils.is_null(builder, start), dots, added), target, align=4)
        return context.get_dummy_value()

    return numba.void(rows, out, x, weight, place), generate
