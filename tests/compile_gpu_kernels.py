"""Compiles the Triton kernels to machine code for real GPUs, which needs none, and checks that they would fit.

python tests/compile_gpu_kernels.py 80 89 90      # compute capabilities
"""

import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from offbeat.kernels.gpu import ops

MOST_SHARED = 99 * 1024  # what a program may have on the smallest GPUs since Ampere
# Each has its heads, key heads, the sizes of keys and values, a soft cap, and whether there are sinks.
SHAPES = {
    "Qwen2.5": (12, 2, 128, 128, 0.0, False),
    "gpt-oss": (64, 8, 64, 64, 0.0, True),
    "Gemma 2": (8, 4, 256, 256, 50.0, False),
    "DeepSeek": (16, 16, 192, 128, 0.0, False),
    "Gemma 4": (8, 1, 512, 512, 0.0, False),
}


def launch_all(dtype, heads, key_heads, size, value_size, cap, sinks):
    def tensor(*shape):
        return torch.zeros(*shape, dtype=dtype, requires_grad=True)

    numbers, sinks, indices = (0.1, 100, cap), torch.zeros(heads) if sinks else None, torch.zeros(4, 4).long()
    query, cache = (
        tensor(4, heads, size),
        [tensor(2, key_heads, size, 32), tensor(2, key_heads, 32, value_size)],
    )
    for starts in (None, indices):
        ops.attend_paged(query, cache, (indices,) * 3, starts, numbers, sinks)
    if size <= 256:
        key, value, row = tensor(4, key_heads, size), tensor(4, key_heads, value_size), (indices.int(),) * 6
        ops.attend_row(query, key, value, ops.RowTiles(*row), numbers, sinks).sum().backward()
    ops.draw(tensor(1, 151_936), torch.zeros(1, 2))


def resources(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return re.search(r"REG:\d+ STACK:\d+", usage)[0]


def main(capabilities):
    compiled, own_run, too_large = [], triton.JITFunction.run, 0
    triton.JITFunction.run = lambda *given, **named: compiled.append(
        own_run(*given, **named | {"warmup": True})
    )
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(multi_processor_count=132)
    for capability in capabilities:
        driver = types.SimpleNamespace(
            get_current_device=lambda capability=capability: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)
        for dtype in (torch.bfloat16, torch.float32):
            for name, shape in SHAPES.items():
                compiled.clear()
                launch_all(dtype, *shape)
                for kernel in compiled:
                    shared = kernel.metadata.shared
                    too_large += shared > MOST_SHARED
                    print(
                        f"sm_{capability} {dtype} {name} {kernel.name}: SHARED:{shared} {resources(kernel)}"
                    )
    sys.exit(f"{too_large} kernels need too much shared memory." if too_large else 0)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [80, 89, 90])
