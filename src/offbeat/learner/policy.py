"""Holds the model that learns: its fp32 master weights, its gradients, and its passes over train samples."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from offbeat import kernels
from offbeat.learner.linear import add_gradients_in_place, joined, make_embeddings_sparse, tune_linears
from offbeat.learner.packed_attention import PackedPlan
from offbeat.learner.packed_recurrence import PackedRecurrence
from offbeat.learner.packing import PackedSequences, pack
from offbeat.learner.prefix import AfterPrefix, KeptPrefix
from offbeat.models import LanguageModel, attention, precision
from offbeat.models.architectures import is_llama_like
from offbeat.models.compiled_layers import compile_layers
from offbeat.models.hardware import upload
from offbeat.models.recurrent_layers import HybridPlan, family_of, follow_plans
from offbeat.models.vision import PictureInputs, Vision
from offbeat.samples import TrainSample


@dataclass(frozen=True)
class HiddenStates:
    """These states predict some samples' tokens, and `logits` takes any chunk of them."""

    states: Tensor  # [tokens, width]
    logits: Callable[[Tensor], Tensor]
    places: np.ndarray | None = (
        None  # [tokens]: tokens that follow the same ones have the same place and state
    )


def own_tokens(samples: Sequence[TrainSample]) -> np.ndarray:
    """Lay the samples' loss masks end to end."""
    return np.concatenate([one.loss_mask or [True] * len(one.token_ids) for one in samples]).astype(bool)


def _gpu_plan(packed: PackedSequences, device: torch.device) -> attention.Plan:
    from offbeat.learner.gpu import GpuPackedPlan  # without Triton this raises, within the start-up check

    return GpuPackedPlan(packed, device)


def _pictures_in(
    packed: PackedSequences, samples: Sequence[TrainSample], vision: Vision | None
) -> PictureInputs | None:
    if vision is None:
        return None
    owners = np.empty(len(packed.ids), np.int64)
    for index, path in enumerate(packed.paths):  # a shared token follows the same pictures in all its samples
        owners[path.places] = index
    return vision.for_tuned_pass(list(map(vision.locate, samples)), owners, packed.ids, packed.positions)


class PolicyModel:
    """Runs a model's forward pass on either path, and keeps the fp32 weights and gradients that it learns with."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.tuned, self.gpu_kernels, self.has_gradients = model, False, False, False
        self.compiled = False  # like `gpu_kernels`, it says what `tune` installs
        self._plan: Callable[[PackedSequences, torch.device], attention.Plan] = PackedPlan
        self._place()
        # The model computes with `_copies`. In bf16 they are dithered from the fp32 `parameters`, which learn.
        self.parameters = self._copies = {n: p for n, p in model.module.named_parameters() if p.requires_grad}
        if model.dtype == torch.bfloat16:
            self.parameters = {name: self._master_of(copy, name) for name, copy in self._copies.items()}
            self.cast()

    def _place(self) -> None:
        self.model.module.to(self.model.device)

    def _master_of(self, parameter: nn.Parameter, name: str) -> nn.Parameter:
        master = nn.Parameter(parameter.data.float())
        precision.narrow(parameter, name)
        return master

    def cast(self) -> None:
        """Bring the weights that the model computes with up to date, after `parameters` have changed."""
        if self._copies is not self.parameters:
            for name, master in self.parameters.items():
                precision.dither_into(self._copies[name], master, name)

    def zero_gradients(self) -> None:
        """Set zeros rather than None, so that a step with nothing to learn still applies momentum and decay."""
        for name, master in self.parameters.items():
            self._copies[name].grad = master.grad = torch.zeros_like(master)
        self.has_gradients = True

    def drop_gradients(self) -> None:
        self.has_gradients = False
        for name, master in self.parameters.items():
            self._copies[name].grad = master.grad = None

    def tune(self) -> contextlib.ExitStack:
        """Take the tuned path. Closing the result goes back to the plain one."""
        undo, settings = contextlib.ExitStack(), self.model.module.config
        undo.callback(setattr, settings, "_attn_implementation", settings._attn_implementation)
        undo.callback(setattr, self, "tuned", False)
        settings._attn_implementation, self.tuned = attention.NAME, True
        follow_plans(self.model.module, undo)
        undo.callback(setattr, self, "_plan", self._plan)
        self._install_kernels(undo)
        if self.gpu_kernels:
            self._plan = _gpu_plan
        return undo

    def _install_kernels(self, undo: contextlib.ExitStack) -> None:
        tune_linears(self.model.module, undo)
        make_embeddings_sparse(self.model.module, undo)
        if kernels.on(self.model.device):
            from offbeat.learner.fused import KernelPackedPlan, fuse_modules

            fuse_modules(self.model, undo)
            self._plan = KernelPackedPlan
        elif self.compiled:
            module = self.model.module
            add_gradients_in_place(module, undo)
            layers = self.model.attention_layers() if is_llama_like(module) else []
            compile_layers(
                self.model, layers, lambda *names: joined(list(map(module.get_submodule, names))), undo
            )

    @property
    def fused(self) -> bool:
        """Tell whether log-probs may take the device's fused kernels."""
        return self.tuned and (self.compiled or self.model.device.type != "cuda")

    def forward(self, samples: Sequence[TrainSample], prefix: KeptPrefix | None = None) -> HiddenStates:
        """Run one pass: the model's own padded one, or the tuned one over packed sequences.

        Only the tokens that the model wrote get a state, so a tool's result never reaches the output layer.
        With a `prefix`, which all the samples must begin with, only what follows it is computed.
        """
        model, own = self.model, own_tokens(samples)
        if not self.tuned:
            logits = model.plain_logits(samples)
            return HiddenStates(
                logits if own.all() else logits[torch.from_numpy(own).to(model.device)], Tensor.float
            )
        packed = pack(list(map(model.keys, samples)))
        places = [path.places[len(s.prompt_ids) - 1 :] for path, s in zip(packed.paths, samples, strict=True)]
        start, plan = prefix.length if prefix else 0, self._plan(packed, model.device)
        arrays = packed.ids[start:], packed.positions[start:], np.concatenate(places)[own] - start
        ids, positions, wanted = upload(model.device, *arrays)
        if prefix:
            plan = AfterPrefix(prefix, plan)
        if family_of(model.architecture):
            narrow = self.compiled and model.dtype == torch.bfloat16
            plan = HybridPlan(plan.attend, PackedRecurrence(packed, model.device, narrow))
        states = model.hidden(ids, positions, plan, _pictures_in(packed, samples, model.vision))
        return HiddenStates(states.index_select(0, wanted), model.logits, arrays[2])

    @property
    def can_keep_prefix(self) -> bool:
        """Tell whether keys and values are all that later tokens need of a prefix."""
        return self.tuned and not (self.model.vision or family_of(self.model.architecture))

    def keep_prefix(self, ids: list[int]) -> KeptPrefix:
        packed, device = pack([ids]), self.model.device
        prefix = KeptPrefix(len(ids), self._plan(packed, device))
        inputs, positions = upload(device, packed.ids, packed.positions)
        self.model.hidden(inputs, positions, prefix)
        return prefix

    def release(self) -> None:
        """Forget what passes left behind. Only a sharded model has anything."""

    @contextlib.contextmanager
    def recomputing(self) -> Iterator[None]:
        """Use gradient checkpointing. transformers' own switch works only in training mode, with dropout on."""
        layers = [one for one in self.model.module.modules() if isinstance(one, GradientCheckpointingLayer)]
        replaced = [vars(layer).get("forward") for layer in layers]
        for layer in layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer, forward in zip(layers, replaced, strict=True):
                del layer.forward
                if forward:
                    layer.forward = forward
