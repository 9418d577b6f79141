"""Wraps a transformers model with its precision, its adapters, and the two ways to run it."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offbeat.config import Lora, ModelSettings
from offbeat.models import (
    adapters,
    architectures,
    attention,
    loading,
    precision,
    quantisation,
    saving,
    wrappers,
)
from offbeat.models.hardware import choose_device, choose_dtype, gathered, keep_freed_memory
from offbeat.models.sources import adapter_of
from offbeat.models.vision import PictureInputs, Vision, plain_inputs, tuned_inputs
from offbeat.samples import TrainSample


class LanguageModel:
    def __init__(self, module: Any, tokenizer: Any, settings: ModelSettings, trainable: bool = True) -> None:
        """A trainable model is left in main memory with its trained weights in fp32, for the learner to place."""
        self.settings, self.device = settings, choose_device(settings.device)
        self.dtype = choose_dtype(settings.dtype, self.device)
        self.adapters = adapters.add_adapters(module, settings) if settings.lora else None
        if settings.lora and settings.lora.base_bits:
            quantisation.quantise(module, settings.lora.base_bits, self.dtype, self.device)
        self.module, self.tokenizer, self.name, self.trainable = module, tokenizer, settings.model, trainable
        self.architecture = module.config.get_text_config()
        self.decoder_name, self.published = wrappers.decoder_name(module), saving.Published()
        self.end_tokens = loading.end_tokens_of(settings, tokenizer, module.config, module.generation_config)
        text = wrappers.text_parameters(module)
        for name, weight in module.named_parameters():
            weight.requires_grad_(weight.requires_grad and name in text)
        self.trained = [name for name, weight in module.named_parameters() if weight.requires_grad]
        if not trainable:
            module.requires_grad_(False)
        if self.dtype == torch.bfloat16:
            precision.keep_sums_in_fp32(module)
            self.narrow_frozen()
        if not trainable:
            module.to(self.device)
        processor = getattr(tokenizer, "processor", None)  # it has one only if the data has pictures
        self.vision = Vision(module, processor, self.device, self.dtype) if processor else None

    @property
    def decoder(self) -> Any:
        """This is the text model without its output layer, and without any vision tower around it."""
        return self.module.get_submodule(self.decoder_name)

    def narrow_frozen(self) -> None:
        """Cast the frozen weights to bf16, but for a vision tower's, which must be saved as they came."""
        for name, weight in wrappers.text_parameters(self.module).items():
            if not weight.requires_grad:
                precision.narrow(weight, name)

    def frozen_copy(self) -> "LanguageModel":
        """Copy the modules but not their weights, so that the copy can be given other kernels or weights."""
        shared: dict[int, Any] = {
            id(w): nn.Parameter(w.data, False) if w.requires_grad else w for w in self.module.parameters()
        }
        for layer in quantisation.quantised_layers(self.module):
            shared |= {id(packed): packed for packed in layer.buffers()}
        other = copy.copy(self)
        other.module, other.adapters = copy.deepcopy(self.module, shared), None
        return other

    def hardware(self) -> dict[str, Any]:
        return {
            "device": torch.cuda.get_device_name(self.device)
            if self.device.type == "cuda"
            else self.device.type,
            "cpu_kernels": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def keys(self, sample: TrainSample) -> list[int]:
        """Give a sample's input ids in a form that differs wherever its pictures do."""
        if not (self.vision and sample.images):
            return sample.input_ids
        keys = self.vision.keys(sample)
        return keys + sample.input_ids[len(keys) :]

    def plain_logits(self, samples: Sequence[TrainSample]) -> Tensor:
        """Predict the samples' tokens with one right-padded batch through the model's own forward pass."""
        rows = [torch.tensor(sample.input_ids, device=self.device) for sample in samples]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        mask = nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        with plain_inputs(self.vision, self.module, ids, samples) as inputs, self.autocast():
            logits = self.module(**inputs, attention_mask=mask, use_cache=False).logits
        return torch.cat([logits[i, len(s.prompt_ids) - 1 : len(rows[i])] for i, s in enumerate(samples)])

    def hidden(
        self, ids: Tensor, positions: Tensor, plan: attention.Plan, pictures: PictureInputs | None = None
    ) -> Tensor:
        """Run all but the output layer on [tokens]. The model must be on `attention.NAME`."""
        with self.autocast():
            decoder = self.decoder
            output = decoder(**tuned_inputs(decoder, ids, positions, pictures), use_cache=False, plan=plan)
        return output.last_hidden_state.squeeze(0)

    @torch.no_grad()
    def attention_layers(self) -> list[attention.Layer]:
        """Find each layer's settings by passing one token through the model's own code."""
        found: list[attention.Layer] = []

        class Recorder:
            def attend(self, layer: attention.Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
                found.append(layer)
                return query

        zero = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.hidden(zero, zero, Recorder())
        return found

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the output layer. In bf16 the result may be bf16 too, so widen it before any arithmetic."""
        with self.autocast():
            raw = self.module.get_output_embeddings()(hidden)
        return architectures.after_head(self.architecture, raw)

    def weights(self, merged: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield the trained weights as the model computes with them, or all weights with adapters merged in."""
        adapted = adapters.adapted_weights(self.module) if merged else {}
        for name, weight in self.module.named_parameters():
            if ".lora_" not in name if merged else name in self.trained:
                whole = gathered(weight.detach().to(self.dtype))  # exact, since it is dithered already
                if layer := adapted.get(adapters.plain_name(name)):
                    whole = whole + adapters.lora_update(layer)
                yield adapters.plain_name(name), precision.cast(whole, name, self.dtype)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take the trained weights of another copy of this model, without copying those that already fit."""
        parameters = dict(self.module.named_parameters())
        for name, weight in weights:
            parameters[name].data = weight.to(parameters[name])

    def save(
        self,
        folder: Path,
        weights: dict[str, Tensor],
        merged: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Write a model folder, or under LoRA the adapter, with these weights. `merged` uses the model up."""
        parameters = dict(self.module.named_parameters())
        with precision.holding({parameters[name]: weight.data for name, weight in weights.items()}):
            if self.adapters and not merged:
                self.adapters.save_pretrained(folder)
                quantisation.record_bits(self.module, folder)
            else:
                quantisation.dequantise(self.module)
                whole = adapters.merge_adapters(self.adapters) if self.adapters else self.module
                saving.save_weights(whole, folder, self.published, dtype)
        saving.save_companions(self.tokenizer, folder, self.published)


def load_model(settings: ModelSettings, tokenizer: Any, trainable: bool = True) -> LanguageModel:
    device = choose_device(settings.device)
    # QLoRA is chosen for its memory, and the matrices that it unpacks would leave the heap full of holes.
    if device.type == "cpu" and not (settings.lora and settings.lora.base_bits):
        keep_freed_memory()
    bits = quantisation.recorded_bits(adapter_of(settings))
    if bits and settings.keep_quantised and not (trainable or settings.lora):
        settings = dataclasses.replace(settings, lora=Lora(base_bits=bits))
    # Weights that learn stay fp32: at lr 1e-6, bf16 would round every update away.
    dtype = torch.float32 if trainable and not settings.lora else choose_dtype(settings.dtype, device)
    model = LanguageModel(loading.load_module(settings, dtype), tokenizer, settings, trainable)
    model.published = saving.read_published(settings, model.module, loading.load_published_config(settings))
    return model
