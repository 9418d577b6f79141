"""The model being trained, with its two paths: its own forward pass, and the tuned one over packed rows."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from offbeat.config import Config
from offbeat.models import attention, loading, precision
from offbeat.models.hardware import choose_device, choose_dtype, gathered, keep_freed_memory
from offbeat.models.lean import make_lean
from offbeat.models.linear import make_embeddings_sparse, packed_weights, tune_linears
from offbeat.models.packing import Row, pack
from offbeat.models.row_attention import RowPlan, VarlenPlan
from offbeat.records import TrainSample


@dataclass(frozen=True)
class HiddenStates:
    """The states that predict some targets' tokens. `logits` takes any chunk of them."""

    states: Tensor  # [tokens, width]
    logits: Callable[[Tensor], Tensor]


def model_inputs(target: TrainSample) -> list[int]:
    return target.prompt_ids + target.token_ids[:-1]  # the last token predicts nothing


class Policy:
    def __init__(self, model: Any, tokenizer: Any, config: Config, trainable: bool = True) -> None:
        self.device = choose_device(config.device)
        self.dtype = choose_dtype(config.dtype, self.device)
        self.adapters = loading.add_adapters(model, config.lora, config.seed) if config.lora else None
        self.model, self.trainable = model, trainable
        self.tokenizer = tokenizer
        self.architecture = model.config.get_text_config()
        self.end_tokens = loading.end_tokens(tokenizer, self.architecture, model.generation_config)
        if self.dtype == torch.bfloat16:
            precision.keep_sums_in_fp32(model)
            for name, parameter in model.named_parameters():
                if not (trainable and parameter.requires_grad):
                    precision.narrow(parameter, name)
        self._place(model)
        # The model computes with `_copies`. In bf16 they are dithered from the fp32 `parameters`, which learn.
        self.parameters = self._copies = {n: p for n, p in model.named_parameters() if p.requires_grad}
        if trainable and self.dtype == torch.bfloat16:
            self.parameters = {name: self._master_of(p, name) for name, p in self._copies.items()}
            self.cast()
        self._starting: dict[Tensor, Tensor] = {}
        self._varlen = config.speed.varlen_attention and self.device.type == "cuda"
        self._own_attention, self._undo = model.config._attn_implementation, contextlib.ExitStack()
        self.tuned = False

    def _place(self, model: Any) -> None:
        model.to(self.device)

    def _master_of(self, parameter: torch.nn.Parameter, name: str) -> torch.nn.Parameter:
        master = torch.nn.Parameter(parameter.data.float())
        precision.narrow(parameter, name)
        return master

    def cast(self) -> None:
        """Bring the weights that the model computes with up to date, after `parameters` have changed."""
        if self._copies is not self.parameters:
            for name, master in self.parameters.items():
                precision.dither_into(self._copies[name], master, name)

    def zero_gradients(self) -> None:
        """Zeros rather than None: a step with nothing to learn still applies momentum and weight decay."""
        for name, master in self.parameters.items():
            self._copies[name].grad = master.grad = torch.zeros_like(master)

    def drop_gradients(self) -> None:
        for name, master in self.parameters.items():
            self._copies[name].grad = master.grad = None

    def tune(self) -> None:
        self.model.config._attn_implementation, self.tuned = attention.NAME, True
        self._fit_kernels()

    def untune(self) -> None:
        self.model.config._attn_implementation, self.tuned = self._own_attention, False
        self._undo.close()

    def _fit_kernels(self) -> None:
        tune_linears(self.model, self._undo)
        make_embeddings_sparse(self.model, self._undo)
        if self.dtype == torch.float32:
            make_lean(self.model, self._undo)

    def release(self) -> None:
        """Forget what a pass left behind. Only a sharded model has anything."""

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    # The plain path

    def read_plain(self, targets: Sequence[TrainSample]) -> HiddenStates:
        """One right-padded batch through the model's own forward pass."""
        rows = [torch.tensor(model_inputs(target), device=self.device) for target in targets]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        with self._autocast():
            logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        kept = [logits[i, len(target.prompt_ids) - 1 : len(rows[i])] for i, target in enumerate(targets)]
        return HiddenStates(torch.cat(kept), Tensor.float)

    # The tuned path

    def plan(self, row: Row) -> attention.Plan:
        return (VarlenPlan if self._varlen else RowPlan)(row, self.device)

    def hidden(self, ids: Tensor, positions: Tensor, plan: attention.Plan) -> Tensor:
        """[tokens] to [tokens, width]: everything but the output layer."""
        with self._autocast():
            output = self.model.base_model(
                input_ids=ids[None], position_ids=positions[None], use_cache=False, plan=plan
            )
        return output.last_hidden_state.squeeze(0)

    def hidden_at(self, row: Row, places: np.ndarray, plan: attention.Plan) -> Tensor:
        ids, positions, wanted = (
            torch.from_numpy(a).to(self.device) for a in (row.ids, row.positions, places)
        )
        return self.hidden(ids, positions, plan).index_select(0, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        with self._autocast():
            return self.after_head(self.model.get_output_embeddings()(hidden).float())

    def after_head(self, logits: Tensor) -> Tensor:
        """What Granite, Cohere and Gemma do after the output layer."""
        if divisor := getattr(self.architecture, "logits_scaling", None):
            logits = logits / divisor
        if factor := getattr(self.architecture, "logit_scale", None):
            logits = logits * factor
        if cap := getattr(self.architecture, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def read_packed(self, targets: Sequence[TrainSample]) -> HiddenStates:
        row = pack([model_inputs(target) for target in targets])
        places = [path.places[len(t.prompt_ids) - 1 :] for path, t in zip(row.paths, targets, strict=True)]
        return HiddenStates(self.hidden_at(row, np.concatenate(places), self.plan(row)), self.logits)

    # Either path

    def read(self, targets: Sequence[TrainSample]) -> HiddenStates:
        return self.read_packed(targets) if self.tuned else self.read_plain(targets)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """For sampling: no gradients, and weights packed once."""
        # Inference mode is quicker, but a table that an unknown model caches under it could not be trained through.
        no_gradients = torch.inference_mode() if self.tuned else torch.no_grad()
        with no_gradients, packed_weights(self.model, self.dtype), self._autocast():
            yield

    @contextlib.contextmanager
    def recomputing(self) -> Iterator[None]:
        """Gradient checkpointing. transformers' own switch works only in training mode, with dropout on."""
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    def remember_start(self) -> None:
        """Keep the starting weights, in bf16 where that is exact, as it is for most published models."""
        for parameter in self._copies.values():
            half = parameter.detach().to(torch.bfloat16, copy=True)
            exact = torch.equal(half.to(parameter.dtype), parameter)
            self._starting[parameter] = half if exact else parameter.detach().clone()

    def as_started(self, only: torch.nn.Module | None = None) -> contextlib.AbstractContextManager[None]:
        """Be the starting model for a while. An fp32 copy takes the room that the gradients leave free."""
        trained = (p for p in (only or self.model).parameters() if p.requires_grad)
        return _swapped({p: self._starting[p].to(p.dtype) for p in trained})

    def merged_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Every weight, as a model without adapters has it. Nothing is merged in place."""
        for name, weight in self.model.named_parameters():
            layer, adapted, kind = name.partition(".base_layer.")
            if ".lora_" not in name:
                whole = gathered(weight.detach())
                if adapted and kind == "weight":
                    whole = whole + loading.lora_update(self.model.get_submodule(layer))
                yield name.replace(".base_layer.", "."), precision.cast(whole, name, self.dtype)

    def save(self, folder: Path, merged: bool = False) -> None:
        """An ordinary model folder, or under LoRA the adapter. `merged` uses the policy up."""
        model = self.model if self.adapters is None else self.adapters
        if merged and self.adapters is not None:
            model = self.adapters.merge_and_unload()
        loading.make_saveable(self.model.generation_config)
        with _swapped({self._copies[name]: master.data for name, master in self.parameters.items()}):
            model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def _swapped(values: dict[Tensor, Tensor]) -> Iterator[None]:
    current = {parameter: parameter.data for parameter in values}
    try:
        for parameter, data in values.items():
            parameter.data = data
        with torch.no_grad():
            yield
    finally:
        for parameter, data in current.items():
            parameter.data = data


def load_policy(
    config: Config, tokenizer: Any, trainable: bool = True, kind: type[Policy] = Policy
) -> Policy:
    device = choose_device(config.device)
    if device.type == "cpu":
        keep_freed_memory()
    # Weights that learn stay fp32: at lr 1e-6, bf16 would round every update away.
    dtype = torch.float32 if trainable and not config.lora else choose_dtype(config.dtype, device)
    return kind(loading.load_model(config, dtype), tokenizer, config, trainable)
