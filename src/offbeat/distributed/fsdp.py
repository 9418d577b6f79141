"""Applies FSDP2 from outside to the policy and the learner that one process uses.

Every learner must make the same collective calls in the same order. So each makes the same number of passes, and
the output layer, whose chunks differ in number, belongs to the root: that stays gathered for a whole pass.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from offbeat.distributed import shards
from offbeat.learner import LocalLearner, LossOutput
from offbeat.learner.linear import tune_linears
from offbeat.learner.policy import HiddenStates, PolicyModel
from offbeat.learner.prefix import KeptPrefix
from offbeat.samples import TrainSample

T = TypeVar("T")


class _Root(nn.Module):
    """Wraps a pass in a module call, at which FSDP gathers weights. The tuned path never calls the whole model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, read: Callable[[], HiddenStates]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        hidden = read()
        return hidden.states, hidden.logits


def _layer_norm(norm: nn.LayerNorm, inputs: Tensor) -> Tensor:
    """Normalise in fp32, since a CPU refuses fp32 inputs beside the bf16 weights that FSDP gathers."""
    weight, bias = (None if part is None else part.float() for part in (norm.weight, norm.bias))
    return nn.functional.layer_norm(inputs.float(), norm.normalized_shape, weight, bias, norm.eps)


class ShardedPolicy(PolicyModel):
    can_keep_prefix = False  # its passes would not pair up with the other learners'

    def _place(self) -> None:
        """Shard layer by layer, so that no device ever holds the whole model."""
        model = self.model.module
        mesh = init_device_mesh(self.model.device.type, (distributed.get_world_size(),))
        self.root: Any = _Root(model)
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        for module in model.modules():
            if type(module) is nn.LayerNorm:
                module.forward = functools.partial(_layer_norm, module)  # type: ignore[method-assign]
        # Layers are gathered in the type that they compute in. Under autocast alone, each would leave a whole bf16
        # copy behind for the backward pass. The root stays fp32, since its gradient adds up chunk by chunk.
        mixed = MixedPrecisionPolicy(self.model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        units = [
            fully_shard(layer, mesh=mesh, mp_policy=mixed, reshard_after_forward=True)
            for layer in reversed(layers)
        ]
        for sharded in [*units, fully_shard(self.root, mesh=mesh, reshard_after_forward=False)]:
            # Each sample's weight holds the global 1 / N already, so gradients must add up, not average.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    def _master_of(self, parameter: nn.Parameter, name: str) -> nn.Parameter:
        # FSDP's own shard stays fp32, the type of its gradient, and holds the dithered values.
        return nn.Parameter(parameter.detach().clone())

    def _install_kernels(self, undo: contextlib.ExitStack) -> None:
        # FSDP takes no sparse gradients, and a shard cannot be probed for a fused form.
        tune_linears(self.model.module, undo)

    def forward(self, samples: Sequence[TrainSample], prefix: KeptPrefix | None = None) -> HiddenStates:
        return HiddenStates(*self.root(lambda: PolicyModel.forward(self, samples, prefix)))

    def release(self) -> None:
        """Shard again what a pass with no backward left gathered, since that copy would miss the next update."""
        for module in self.root.modules():
            if hasattr(module, "reshard"):
                module.reshard()


class ShardedLearner(LocalLearner):
    """This is one of several learners that each hold a part of every weight. All must make the same calls."""

    policy_type = ShardedPolicy
    _read, _write = staticmethod(shards.read_own), staticmethod(shards.write_own)  # type: ignore[assignment]

    def _add_gradient(self, call: Any) -> LossOutput:
        """Report the loss of all the learners, so that they agree on whether to skip the step."""
        output = super()._add_gradient(call)
        output.loss = self._across_learners(output.loss, distributed.ReduceOp.SUM)
        return output

    def _split(self, samples: Sequence[TrainSample]) -> list[list[int]]:
        """Make as many passes as the other learners."""
        batches = super()._split(samples)
        return batches + [[]] * (
            int(self._across_learners(len(batches), distributed.ReduceOp.MAX)) - len(batches)
        )

    def _within_memory(self, attempt: Callable[[], T]) -> T:
        """Leave running out of memory to the driver, since the others would wait for this one for ever."""
        result = attempt()
        self.policy.release()
        if self.settings.reference:
            self.reference.policy.release()
        return result

    def _across_learners(self, value: float, reduction: Any) -> float:
        shared = torch.tensor(value, dtype=torch.float64, device=self.policy.model.device)
        distributed.all_reduce(shared, reduction)
        return shared.item()


@torch.no_grad()
def copy_into(tensor: Tensor, whole: Tensor) -> None:
    """Copy a whole tensor into one that may be sharded, of which each learner keeps its own part."""
    if isinstance(tensor, DTensor):
        whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(whole)
