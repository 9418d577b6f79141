"""Finds what this machine has. Choices follow its features, never a timing, so that reruns are bit-identical."""

import contextlib
import ctypes
import functools
import platform
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from offbeat.errors import InputError
from offbeat.usercode import after_job

T = TypeVar("T")


def choose_device(name: str) -> torch.device:
    available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        name = "cuda" if available["cuda"] else "cpu"
    if not available[name]:
        raise InputError(f"device is {name}, but torch finds no such device here. Use device=auto.")
    return torch.device(name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        name = "bfloat16" if has_bfloat16(device) else "float32"
    return torch.bfloat16 if name == "bfloat16" else torch.float32


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether bf16 products run in hardware. Emulated, they are many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@functools.cache
def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@functools.cache
def has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or platform.machine() not in ("x86_64", "AMD64"):
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def keep_freed_memory() -> None:
    """Stop glibc from returning large buffers to the system, which must then zero them again page by page."""
    if platform.libc_ver()[0] == "glibc":
        _tune_malloc(mmap_max=0, trim_threshold=-1)
        after_job(_return_freed_memory)


def _return_freed_memory() -> None:
    _tune_malloc(mmap_max=65536, trim_threshold=64 << 20)  # glibc's default, and the most that it adapts to
    trim_heap()


def trim_heap() -> None:
    """Give the system the free memory that glibc holds now."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _tune_malloc(mmap_max: int, trim_threshold: int) -> None:
    ctypes.CDLL(None).mallopt(-4, mmap_max)  # these two numbers are mallopt's names for the settings
    ctypes.CDLL(None).mallopt(-1, trim_threshold)


def release_idle_threads() -> None:
    """End this thread's OpenMP workers. Beside them, another thread's would sleep between operations, not spin."""
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        pause(1)


def upload(device: torch.device, *arrays: np.ndarray) -> list[torch.Tensor]:
    """Send arrays of one type to a GPU in one transfer that the host does not wait for."""
    if device.type != "cuda":
        return [torch.from_numpy(array).to(device) for array in arrays]
    # Each starts on a multiple of 16 bytes, since Triton compiles a kernel again for every other alignment.
    starts = np.cumsum([0, *(-(-array.size // 16) * 16 for array in arrays)]).tolist()
    joined = np.zeros(starts[-1], arrays[0].dtype)
    for start, array in zip(starts, arrays, strict=False):
        joined[start : start + array.size] = array.ravel()
    sent = torch.from_numpy(joined).pin_memory().to(device, non_blocking=True)
    return [
        sent[start : start + one.size].view(one.shape) for start, one in zip(starts, arrays, strict=False)
    ]


@contextlib.contextmanager
def host_syncs(mode: Literal["warn", "error"]) -> Iterator[None]:
    """Have torch warn, or raise, whenever the host waits for the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this is a prototype
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """On a GPU, have torch sum gradients in a fixed order wherever it can, so that a resumed run repeats exactly."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings: Any = torch.utils.deterministic
    filling, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*deterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = filling


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """Return all of a tensor that may be sharded over several learners, each of which must then ask."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    phrases = ("can't allocate memory", "out of memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(p in str(error) for p in phrases)


def retry_smaller(work: Callable[[], T], shrink: Callable[[], None]) -> T:
    """Do `work` again after `shrink` for as long as memory runs out. `shrink` raises when it can do no more."""
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        shrink()  # out here, the traceback no longer holds the tensors
