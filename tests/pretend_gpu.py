"""Lets the CUDA branches run on real numbers without a GPU.

Every tensor lies in main memory, and those whose storage is marked say that they are on "cuda". Then:

- An operation that mixes the two devices raises, as does `numpy()` of a marked tensor.
- Whatever would make the host wait is counted by line, and obeys `torch.cuda.set_sync_debug_mode`.
- A graph records operations with the storages and Python numbers that they had, changes nothing while it records,
  and replays just those. So a moved tensor or a frozen number gives wrong results, as it would on a GPU.
- Memory that was never written holds NaN, Triton's kernels run in its interpreter, and nothing is compiled.

It knows nothing of streams, of the allocator's caching, or of how CUDA's own kernels round.
"""

import collections
import contextlib
import importlib.util
import sys
import types
import warnings
import weakref
from unittest import mock

import torch
from interpreter import interpreting
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READ_BACK = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"}
_READ_BACK |= {"bincount", "_unique2", "unique_dim", "unique_consecutive", "one_hot"}
_ALLOCATED = weakref.WeakSet()


def place_of(tensor):
    """Give "cuda", "pinned" or None."""
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "place", None) if tensor.layout == torch.strided else None


def on_gpu(value):
    return isinstance(value, Tensor) and place_of(value) == "cuda"


def _marked(tensor, place):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().place = place
        if place == "cuda":
            _ALLOCATED.add(tensor.untyped_storage())
    return tensor


def _allocated(device=None):
    return sum(storage.nbytes() for storage in _ALLOCATED)


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def _unwatched():
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.autocast("cpu", enabled=False):
        yield


class Gpu:
    def __init__(self):
        self.syncs = collections.Counter()  # by "file:line"
        self.launches = collections.Counter()  # of Triton's kernels, by name
        self.taken = 0  # the bytes that other processes hold
        self.limit = None  # on the bytes of this one
        self.recording, self.sync_mode, self.recorded, self.replayed = None, "default", 0, 0

    def wait(self):
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.recording:
            raise RuntimeError("operation not permitted when stream is capturing")
        if self.sync_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename:
            frame = frame.f_back
        self.syncs[f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"] += 1

    def transfer(self, host_side, non_blocking):
        if self.recording or not (non_blocking and host_side == "pinned"):
            self.wait()


class _Graph:
    def __init__(self, gpu):
        self.gpu, self.calls, self.overwritten = gpu, [], []

    def pool(self):
        return 0, 1

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.gpu.recording = self

    def note(self, function, arguments, options, results=()):
        with _unwatched():  # an alias keeps the storage, whatever becomes of the tensor's `data`
            self.calls.append(
                (function, *tree_map_only(Tensor, Tensor.detach, (arguments, options, results)))
            )

    def capture_end(self):
        self.gpu.recording, self.gpu.recorded = None, self.gpu.recorded + 1
        with _unwatched():
            for tensor, before in reversed(self.overwritten):
                tensor.copy_(before)

    def replay(self):
        self.gpu.replayed += 1
        with _unwatched():
            for function, arguments, options, results in self.calls:
                for old, new in zip(results, _tensors(function(*arguments, **options)), strict=True):
                    old.copy_(new)


class _Operations(TorchDispatchMode):
    """Checks each of torch's operations, marks its results, and hands it to any graph that is recording."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.creating = gpu, False

    def __torch_dispatch__(self, function, kinds, arguments=(), options=None):
        options, name = options or {}, function.overloadpacket.__name__
        if function.is_view and not function.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            return function(*arguments, **options)
        inputs = _tensors(arguments, options)
        if not (any(map(on_gpu, inputs)) if inputs else self.creating):
            return function(*arguments, **options)
        self._check(name, arguments, inputs)
        if graph := self.gpu.recording:
            for declared, given in zip(function._schema.arguments, arguments, strict=False):
                if declared.alias_info and declared.alias_info.is_write:
                    graph.overwritten += [(tensor, tensor.clone()) for tensor in _tensors(given)]
        result = function(*arguments, **options)
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        new = [tensor for tensor in _tensors(result) if id(tensor.untyped_storage()) not in known]
        if self.gpu.limit and new and _allocated() + sum(tensor.nbytes for tensor in new) > self.gpu.limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        for tensor in new:
            _marked(tensor, "cuda")
            if "empty" in name and tensor.is_floating_point():
                tensor.fill_(torch.nan)
        if graph and "empty" not in name and (new or function._schema.is_mutable):
            graph.note(function, arguments, options, _tensors(result))
        return result

    def _check(self, name, arguments, inputs):
        on_host = [tensor for tensor in inputs if not on_gpu(tensor) and tensor.ndim]
        if name == "copy_" and on_gpu(arguments[0]) != on_gpu(arguments[1]):
            self.gpu.transfer(place_of(arguments[1]), arguments[2:] == (True,))
        elif name in _INDEXING and on_gpu(arguments[0]):
            indices = _tensors(arguments[1])
            if any(not on_gpu(index) or index.dtype == torch.bool for index in indices):
                self.gpu.wait()
            on_host = [tensor for tensor in _tensors(arguments[2:]) if not on_gpu(tensor) and tensor.ndim]
        if on_host and name != "copy_":
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if name in _READ_BACK or (name == "repeat_interleave" and inputs[-1] is arguments[:2][-1]):
            self.gpu.wait()
        if (
            name == "_grouped_mm" and inputs[0].dtype != torch.bfloat16
        ):  # it then loops over groups on the host
            self.gpu.wait()


class _Devices(TorchFunctionMode):
    """Answers where a tensor lies, and moves or makes tensors. torch itself never hears of CUDA."""

    def __init__(self, gpu, operations):
        super().__init__()
        self.gpu, self.operations = gpu, operations

    def __torch_function__(self, function, kinds, arguments=(), options=None):
        options, name = options or {}, getattr(function, "__name__", "")
        marked = bool(arguments) and on_gpu(arguments[0])
        if name == "__get__" and marked:
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (asked := getattr(function.__self__, "__name__", "")) in answers:
                return answers[asked]
        elif name in ("to", "cpu", "cuda"):
            return self._move(
                arguments[0], *({"cpu": [CPU], "cuda": [CUDA]}.get(name) or arguments[1:]), **options
            )
        elif name == "histc":  # only CUDA counts integers
            return function(arguments[0].float(), *arguments[1:], **options).to(arguments[0].dtype)
        elif name == "addmm" and "out_dtype" in options:  # only CUDA widens a product
            assert marked and arguments[0].dtype == options["out"].dtype == options["out_dtype"]
            with torch.autocast("cpu", enabled=False):
                with _unwatched():
                    wide = [_marked(one.float(), place_of(one)) for one in arguments]
                return function(*wide, out=options["out"])
        elif name == "pin_memory":
            return _marked(arguments[0].clone(), "pinned")
        elif name in ("numpy", "__array__") and marked:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        elif name in ("tolist", "__deepcopy__") and marked:
            with _unwatched():
                result = function(*arguments, **options)
            return _marked(result, "cuda") if name == "__deepcopy__" else self.gpu.wait() or result
        elif _is_cuda(options.get("device")) or (name == "new_tensor" and marked):
            if name in ("tensor", "as_tensor", "new_tensor"):
                return self._move(self.call(False, function, arguments, options | {"device": CPU}), CUDA)
            return self.call(True, function, arguments, options | {"device": CPU})
        return self.call(any(map(on_gpu, tree_leaves(arguments))), function, arguments, options)

    def call(self, on_device, function, arguments, options):
        """Within a call on the device, what torch makes from nothing lies there too."""
        before, self.operations.creating = self.operations.creating, on_device
        try:
            return function(*arguments, **options)
        finally:
            self.operations.creating = before

    def _move(self, tensor, *arguments, non_blocking=False, **options):
        wanted = on_gpu(tensor)
        for value in (*arguments, *options.values()):
            if isinstance(value, Tensor | str | torch.device):
                wanted = on_gpu(value) or _is_cuda(value)
        arguments = [CPU if _is_cuda(value) else value for value in arguments]
        result = tensor.to(*arguments, **{k: CPU if _is_cuda(v) else v for k, v in options.items()})
        if wanted == on_gpu(tensor):
            return result
        self.gpu.transfer(place_of(tensor), non_blocking)
        return _marked(result.clone(), "cuda" if wanted else None)


def _launching(gpu):
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def watched(executor, *arguments, **options):
        if not all(on_gpu(tensor) and tensor.is_contiguous() for tensor in _tensors(arguments, options)):
            raise ValueError(f"{executor.fn.__name__} was given a tensor that is strided, or on the host")
        gpu.launches[executor.fn.__name__] += 1
        if gpu.recording:
            return gpu.recording.note(launch, (executor, *arguments), options)
        with _unwatched():
            return launch(executor, *arguments, **options)

    return mock.patch.object(GridExecutor, "__call__", watched)


@contextlib.contextmanager
def pretend_gpu(gib=80):
    gpu = Gpu()
    devices = _Devices(gpu, operations := _Operations(gpu))
    stream = types.SimpleNamespace(wait_stream=lambda other: None)
    properties = types.SimpleNamespace(total_memory=gib * 2**30, multi_processor_count=4)
    properties.memory_clock_rate, properties.memory_bus_width = 2_619_000, 5120  # for transformers' experts
    cuda = {
        "get_device_name": lambda device=None: "a pretended GPU",
        "get_device_properties": lambda device=None: properties,
        "get_device_capability": lambda device=None: (9, 0),
        "is_bf16_supported": lambda including_emulation=True: True,
        "mem_get_info": lambda device=None: (gib * 2**30 - gpu.taken - _allocated(), gib * 2**30),
        "memory_allocated": _allocated,
        "memory_reserved": _allocated,
        "set_per_process_memory_fraction": lambda share: setattr(
            gpu, "limit", share < 1 and share * gib * 2**30
        ),
        "synchronize": lambda device=None: gpu.wait(),
        "get_sync_debug_mode": lambda: gpu.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_mode", mode),
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": contextlib.nullcontext,
        "CUDAGraph": lambda: _Graph(gpu),
        "is_current_stream_capturing": lambda: bool(gpu.recording),
        "get_rng_state": lambda device=None: torch.zeros(1),
        "set_rng_state": lambda state, device=None: None,
    }
    own_autocast, own_enabled = torch.autocast.__init__, torch.is_autocast_enabled
    own_backward = torch.autograd._engine_run_backward

    def available():  # libraries would go on to ask the driver
        return sys._getframe(1).f_globals["__name__"].startswith("offbeat")

    def autocast(self, device_type, *arguments, **options):
        own_autocast(self, "cpu", *arguments, **options)

    def backward(*arguments, **options):
        with devices:  # `Tensor.backward` has switched it off
            return own_backward(*arguments, **options)

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(mock.patch.multiple(torch.cuda, is_available=available, **cuda))
        enter(mock.patch.object(torch.autocast, "__init__", autocast))
        enter(mock.patch.object(torch, "is_autocast_enabled", lambda device_type="cuda": own_enabled("cpu")))
        enter(mock.patch.object(torch.autograd, "_engine_run_backward", backward))
        enter(
            mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=Tensor.size)
        )  # and no device
        enter(mock.patch("offbeat.kernels.compiled._compile", lambda function: function))
        if importlib.util.find_spec("triton"):
            enter(interpreting())
            enter(_launching(gpu))
        enter(operations)
        enter(devices)
        yield gpu
