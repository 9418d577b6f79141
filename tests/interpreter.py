"""Runs Triton kernels on the CPU in Triton's own interpreter, which is taught here to compute in bf16.

As it comes, the interpreter multiplies bf16's bits as integers, and narrows to bf16 without rounding.
"""

import contextlib
from unittest import mock

import numpy as np


def _widened(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _rounded(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16)


@contextlib.contextmanager
def interpreting():
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    own_cast, own_dot, own_patch = builder.cast_impl, builder.create_dot, interpreter._patch_lang_tensor

    def cast(self, source, kind):
        if source.dtype.scalar == tl.bfloat16:
            source = handle(_widened(source.data), tl.float32)
        return (
            handle(_rounded(source.data), tl.bfloat16)
            if kind.scalar == tl.bfloat16
            else own_cast(self, source, kind)
        )

    def dot(self, left, right, *rest):
        return own_dot(self, cast(self, left, tl.float32), cast(self, right, tl.float32), *rest)

    def patch_tensor(tensor, scope):  # Triton 3.6 reads a loop's bounds in a way that numpy 2.4 refuses
        own_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # Preparing the language again in every inner call takes most of the time, and only Triton's own need it.
    own_prepare, prepared = interpreter._patch_lang, set()

    def prepare(kernel):
        prepared.clear()
        return own_prepare(kernel)

    def call(function, *arguments, **options):
        if (module := function.fn.__module__).startswith("triton") and module not in prepared:
            prepared.add(module)
            own_prepare(function.fn)
        return function.rewrite()(*arguments, **options)

    with (
        mock.patch.multiple(builder, cast_impl=cast, create_dot=dot),
        mock.patch.multiple(interpreter, _patch_lang_tensor=patch_tensor, _patch_lang=prepare),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call),
        np.errstate(all="ignore"),
    ):
        yield
