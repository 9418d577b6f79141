"""Runs a kernel's tasks on torch's own OpenMP threads. A second pool would fight them for the cores."""

import ctypes
import hashlib
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

# With `_nrt` off, threads share no reference counts. Infinities stay exact, since they stand for masked scores.
_OPTIONS: Any = {
    "fastmath": {"nnan", "nsz", "reassoc", "contract", "arcp"},
    "error_model": "numpy",
    "_nrt": False,
}
# With no calls left, code fresh from the compiler is the very code that a later run loads, and rounds alike.
# Only kernels can call these functions, since the wrappers for Python and C take a while to compile.
inline = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)

_START_THREADS = ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
# Numba's cache notices a change only in a kernel's own file, so the name also tells of the files that all use.
_SHARED = hashlib.sha256(
    b"".join(Path(__file__).with_name(f).read_bytes() for f in ("launch.py", "simd.py", "layers.py"))
)
_run_tasks: Any = None  # each kernel has its own, in its copy of `_launcher`


def _launcher(start_threads: int, threads: int, tasks: int, arguments: tuple[Any, ...]) -> None:
    # A thread takes a run of tasks, since neighbours share cache lines and often data.
    _run_tasks(start_threads, threads, tasks, max(tasks // (6 * threads), 1), arguments)


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Turn `body(task, thread, *arguments)` into `launch(tasks, *arguments)`. Threads take tasks as they get free."""
    place = body.__code__
    code = _launcher.__code__.replace(co_filename=place.co_filename, co_firstlineno=place.co_firstlineno)
    # A closure would defeat Numba's cache, so the launcher is copied with globals of its own.
    names = {"_run_tasks": _task_loop(inline(body)), "__name__": body.__module__}
    launcher = types.FunctionType(code, names)
    launcher.__qualname__ = f"{body.__name__}_{_SHARED.hexdigest()[:8]}"
    compiled = numba.njit(cache=True, nogil=True, no_cfunc_wrapper=True)(launcher)
    return lambda tasks, *arguments: compiled(_START_THREADS, torch.get_num_threads(), tasks, arguments)


def _task_loop(body: Any) -> Any:
    @intrinsic
    def run_tasks(typing: Any, start_threads: Any, threads: Any, tasks: Any, run: Any, arguments: Any) -> Any:
        body_type = numba.typeof(body)
        body_signature = body_type.get_call_type(typing, (numba.int64, numba.int64, *arguments), {})

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            one, void, pointer = cgutils.intp_t(1), ir.VoidType(), cgutils.voidptr_t
            # The threads share the next thread's number, the next task's, and the launcher's last arguments.
            shared = cgutils.make_anonymous_struct(
                builder, [cgutils.intp_t(0), cgutils.intp_t(0), *values[2:]]
            )
            worker = ir.Function(
                builder.module, ir.FunctionType(void, [pointer]), builder.module.get_unique_name("worker")
            )
            worker.linkage = "internal"
            inner = ir.IRBuilder(worker.append_basic_block())
            state = inner.bitcast(worker.args[0], shared.type.as_pointer())
            threads_at, tasks_at, *rest = (cgutils.gep_inbounds(inner, state, 0, i) for i in range(5))
            thread = inner.atomic_rmw("add", threads_at, one, "monotonic")
            count, run, packed = map(inner.load, rest)
            given = cgutils.unpack_tuple(inner, packed)
            result = body.overloads[body_signature.args]
            context.add_linking_libs([result.library])
            inner.branch(loop := worker.append_basic_block())
            inner.position_at_end(loop)
            first = inner.atomic_rmw("add", tasks_at, run, "monotonic")
            with inner.if_then(inner.icmp_signed(">=", first, count)):
                inner.ret_void()
            end = inner.select(
                inner.icmp_signed("<", inner.add(first, run), count), inner.add(first, run), count
            )
            with cgutils.for_range(inner, end, start=first) as task:
                context.call_internal_no_propagate(
                    inner, result.fndesc, body_signature, [task.index, thread, *given]
                )
            inner.branch(loop)

            start_type = ir.FunctionType(void, [worker.type, pointer, cgutils.int32_t, cgutils.int32_t])
            data = builder.bitcast(cgutils.alloca_once_value(builder, shared), pointer)
            start = builder.inttoptr(values[0], start_type.as_pointer())
            builder.call(start, [worker, data, builder.trunc(values[1], cgutils.int32_t), cgutils.int32_t(0)])
            return context.get_dummy_value()

        return numba.void(start_threads, threads, tasks, run, arguments), generate

    return run_tasks
