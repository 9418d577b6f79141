"""Linear layers on the kernels that suit the hardware. The weights and their names stay as they were."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from offbeat.models.hardware import has_avx512, has_onednn

_SMALL = 2**16  # below this many weights, the call costs more than the product
_SIBLINGS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def linear_backward(gradient: Tensor, inputs: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Gradients for the inputs and the weight. The second is added in place where it can be, and is then None."""
    for_weight = None
    if inputs is not None and weight.requires_grad:
        rows, inputs = gradient.flatten(0, -2), inputs.flatten(0, -2)
        if weight.grad is None:
            for_weight = rows.T @ inputs
        else:
            weight.grad.addmm_(rows.T, inputs)
    return gradient @ weight, for_weight


class _CpuLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        # On AVX2, torch's own kernel is the faster one once there are enough rows to pay for its packing.
        few_rows = inputs.numel() < 256 * inputs.shape[-1]
        use_onednn = has_onednn(inputs.dtype) and (few_rows or has_avx512())
        return (_onednn if use_onednn else nn.functional.linear)(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        for_bias = gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return *linear_backward(gradient, ctx.saved_tensors[0], ctx.weight), for_bias


class _Packed:
    """Frozen copies of the layers that read one input, such as q, k and v, as a single product."""

    def __init__(self, layers: list["TunedLinear"], dtype: torch.dtype) -> None:
        self.layers, self.dtype = layers, dtype
        self.widths = [layer.out_features for layer in layers]
        weights = [layer.weight.detach().to(dtype) for layer in layers]
        self.weight = torch.cat(weights) if len(layers) > 1 else weights[0]
        self.bias = (
            None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers]).to(dtype)
        )
        self.kernel: Callable[..., Tensor] = nn.functional.linear
        if self.weight.is_cpu and has_onednn(dtype):
            self.kernel, self.weight = _onednn, torch.ops.mkldnn._reorder_linear_weight(self.weight, 64)
        # An input, and the output not yet asked for.
        self.waiting: dict[TunedLinear, tuple[Tensor, Tensor]] = {}

    def output(self, layer: "TunedLinear", inputs: Tensor) -> Tensor:
        seen, output = self.waiting.pop(layer, (None, inputs))
        if seen is inputs:
            return output
        output = self.kernel(
            inputs if inputs.dtype == self.dtype else inputs.to(self.dtype), self.weight, self.bias
        )
        if len(self.layers) == 1:
            return output
        parts = output.split_with_sizes(self.widths, -1)
        self.waiting = {sibling: (inputs, part) for sibling, part in zip(self.layers, parts, strict=True)}
        return self.waiting.pop(layer)[1]


class TunedLinear(nn.Linear):
    packed: _Packed | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is not None:
            return self.packed.output(self, input)
        if input.is_cpu and not torch.is_autocast_enabled("cpu"):
            return _CpuLinear.apply(input, self.weight, self.bias)
        return super().forward(input)


def tune_linears(model: nn.Module, undo: contextlib.ExitStack) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALL:
            module.__class__ = TunedLinear
            undo.callback(setattr, module, "__class__", nn.Linear)


def make_embeddings_sparse(model: nn.Module, undo: contextlib.ExitStack) -> None:
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight.is_cpu:
            module.sparse = True  # a pass then adds only its own rows to the dense gradient
            undo.callback(setattr, module, "sparse", False)


def _sharing_an_input(model: nn.Module) -> Iterable[list[TunedLinear]]:
    groups: defaultdict[object, list[TunedLinear]] = defaultdict(list)
    for path, layer in model.named_modules():
        if isinstance(layer, TunedLinear):
            parent, _, name = path.rpartition(".")
            groups[parent, _SIBLINGS.get(name, name), layer.in_features, layer.bias is None].append(layer)
    return groups.values()


@contextlib.contextmanager
def packed_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Run on copies of the weights, cast and laid out for the kernel once. No copy outlives the block."""
    groups = _sharing_an_input(model)
    try:
        for layers in groups:
            packed = _Packed(layers, dtype)
            for layer in layers:
                layer.packed = packed
        yield
    finally:
        for layer in itertools.chain(*groups):
            layer.packed = None
