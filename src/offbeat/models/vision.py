"""Encodes pictures with a wrapper's frozen tower, and puts the result into a pass on either path."""

import contextlib
import copy
import hashlib
import inspect
import io
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat import pictures
from offbeat.errors import InputError
from offbeat.models.processor import Processor
from offbeat.models.wrappers import decoder_name
from offbeat.samples import Picture, Request, TrainSample

# In these, a picture only replaces embeddings, and in Qwen's it moves rotary positions. A picture's tokens attend
# both ways in Gemma, and reach deeper layers too in Qwen3-VL.
TUNED_TYPES = ("idefics3", "smolvlm", "mistral3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_CACHE_BYTES = 2**30


@dataclass(frozen=True)
class Encoded:
    """This is what the tower made of one picture."""

    output: Any  # of `get_image_features`, with only what the forward pass reads
    states: Tensor  # [placeholders, width]
    grid: Tensor | None  # its patches in time, height and width, from which Qwen's positions follow
    token_types: list[str]  # the arguments with which the model wants to be told which tokens are pictures


@dataclass(frozen=True)
class PromptPictures:
    """This says where a prompt's pictures lie."""

    keys: list[int]  # its ids, with a negative hash of the picture for each placeholder
    images: tuple[Picture, ...]
    places: np.ndarray  # of the placeholders
    rotary: np.ndarray | None = None  # [3, tokens], where pictures have positions of their own
    shift: int = 0  # from the place of a token after the prompt to its rotary position


@dataclass(frozen=True)
class PictureInputs:
    """These are what pictures add to a tuned pass."""

    places: Tensor  # of the placeholders among the pass's tokens
    states: Tensor | None
    rotary: Tensor | None  # [3, tokens]


class Vision:
    def __init__(self, module: Any, processor: Processor, device: torch.device, dtype: torch.dtype) -> None:
        # The tower's modules are copied, since both paths put kernels of their own into a model.
        shared: dict[int, Any] = {id(weight): weight for weight in module.parameters()}
        shared[id(module.get_submodule(decoder_name(module)))] = nn.Identity()
        self.wrapper, self.processor = copy.deepcopy(module.base_model, shared), processor
        self.device, self.dtype = device, dtype
        self._cache: OrderedDict[str, Encoded] = OrderedDict()  # the most recently used comes last
        self._bytes = 0

    def encode(self, picture: Picture) -> Encoded:
        """Run the tower, unless it has seen the picture lately. It is frozen, so its output outlives updates."""
        if picture.digest not in self._cache:
            while self._bytes > _CACHE_BYTES:
                self._bytes -= self._cache.popitem(last=False)[1].states.nbytes
            self._cache[picture.digest] = encoded = self._run_tower(picture)
            self._bytes += encoded.states.nbytes
        self._cache.move_to_end(picture.digest)
        return self._cache[picture.digest]

    @torch.inference_mode(False)  # the learner reads what the engine has encoded
    @torch.no_grad()
    def _run_tower(self, picture: Picture) -> Encoded:
        image, tower = pictures.decode(pictures.bytes_of(picture)), self.wrapper.to(self.device)
        inputs = self.processor.inputs(image, return_tensors="pt").to(self.device)
        taken = inspect.signature(tower.get_image_features).parameters
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            output = tower.get_image_features(
                **{k: v for k, v in inputs.items() if k in taken}, return_dict=True
            )
        states = torch.cat([part.reshape(-1, part.shape[-1]) for part in output.pooler_output])
        if len(states) != (count := self.processor.count(picture)):
            raise InputError(
                f"The processor writes {count} tokens for a picture, and the vision tower makes {len(states)}. "
                "Check data.processor_kwargs."
            )
        kept = {name: output[name] for name in ("pooler_output", "deepstack_features") if name in output}
        types = [name for name in _TOKEN_TYPES if name in inputs]
        return Encoded(type(output)(**kept), states, inputs.get("image_grid_thw"), types)

    def _ids(self, prompt: Request | TrainSample) -> list[int]:
        """Give the ids that hold the pictures. Those that a tool returned stand after an episode's prompt."""
        needed = sum(map(self.processor.count, prompt.images))
        if (
            isinstance(prompt, TrainSample)
            and prompt.prompt_ids.count(self.processor.image_token_id) < needed
        ):
            return prompt.input_ids
        return prompt.prompt_ids

    def places(self, prompt: Request | TrainSample) -> np.ndarray:
        """Find the placeholders of a prompt's pictures. Any later ones are ordinary tokens that the model wrote."""
        found = np.flatnonzero(np.equal(self._ids(prompt), self.processor.image_token_id))
        return found[: sum(map(self.processor.count, prompt.images))]

    def keys(self, prompt: Request | TrainSample) -> list[int]:
        """Give a prompt's ids in a form that tells pictures apart, for whatever shares work between equal ids."""
        keys = np.array(self._ids(prompt), np.int64)
        hashes = [-1 - int(picture.digest[:15], 16) for picture in prompt.images]
        keys[self.places(prompt)] = np.repeat(hashes, list(map(self.processor.count, prompt.images)))
        return keys.tolist()

    def locate(self, prompt: Request | TrainSample) -> PromptPictures:
        keys, places = self.keys(prompt), self.places(prompt)
        if not (prompt.images and hasattr(self.wrapper, "get_rope_index")):
            return PromptPictures(keys, prompt.images, places)
        ids, grids = torch.tensor([keys]), [self.encode(picture).grid for picture in prompt.images]
        rotary, shift = self.wrapper.get_rope_index(
            ids, mm_token_type_ids=(ids < 0).int(), image_grid_thw=_joined(grids).cpu()
        )
        return PromptPictures(keys, prompt.images, places, rotary[:, 0].numpy(), int(shift))

    def for_tuned_pass(
        self, prompts: Sequence[PromptPictures], owners: np.ndarray, keys: np.ndarray, positions: np.ndarray
    ) -> PictureInputs | None:
        """Gather what a pass needs for its tokens, each of which follows the prompt `prompts[owner]`."""
        places, states, rotary = [], [], None
        for owner in np.unique(owners[keys < 0]):
            prompt, at = prompts[owner], np.flatnonzero((owners == owner) & (keys < 0))
            whole = torch.cat([self.encode(picture).states for picture in prompt.images])
            states.append(whole[self._tensor(prompt.places.searchsorted(positions[at]))])
            places += at.tolist()
        if any(prompt.rotary is not None for prompt in prompts):
            shifts, lengths = np.array([(prompt.shift, len(prompt.keys)) for prompt in prompts]).T
            rotary, in_prompt = np.tile(positions + shifts[owners], (3, 1)), positions < lengths[owners]
            for owner in np.unique(owners[in_prompt]):
                if (own := prompts[owner].rotary) is not None:
                    at = np.flatnonzero((owners == owner) & in_prompt)
                    rotary[:, at] = own[:, positions[at]]
        elif not places:
            return None
        return PictureInputs(
            self._tensor(places),
            torch.cat(states) if states else None,
            None if rotary is None else self._tensor(rotary),
        )

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)

    @contextlib.contextmanager
    def for_plain_pass(
        self, module: Any, ids: Tensor, prompts: Sequence[Request | TrainSample]
    ) -> Iterator[dict[str, Any]]:
        """Yield the arguments of the wrapper's own `forward` or `generate`, for rows that begin with the prompts."""
        encoded = [self.encode(picture) for prompt in prompts for picture in prompt.images]
        is_picture = torch.zeros_like(ids)
        for row, prompt in enumerate(prompts):
            is_picture[row, self._tensor(self.places(prompt))] = 1
        output = type(encoded[0].output)(
            **{name: _merged(name, [one.output[name] for one in encoded]) for name in encoded[0].output}
        )
        arguments = {"mm_encoder_outputs": {"image": output}} | dict.fromkeys(
            encoded[0].token_types, is_picture
        )
        if encoded[0].grid is not None:
            arguments["image_grid_thw"] = _joined([one.grid for one in encoded])
        # The wrapper would want a picture for a placeholder that the model drew, so only the embedding sees those.
        drawn = (ids == self.processor.image_token_id) & (is_picture == 0)

        if module.config.model_type == "gemma4":  # it embeds any placeholder as padding
            yield arguments | {"input_ids": ids.masked_fill(drawn, module.config.text_config.pad_token_id)}
            return

        def restore(_: object, inputs: tuple[Tensor]) -> Tensor | None:
            return torch.where(drawn, ids, inputs[0]) if inputs[0].shape == ids.shape else None

        with module.get_input_embeddings().register_forward_pre_hook(restore):
            yield arguments | {"input_ids": ids.masked_fill(drawn, 0)}


def _joined(parts: Sequence[Any]) -> Any:
    return (
        torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [item for part in parts for item in part]
    )


def _merged(name: str, parts: Sequence[Any]) -> Any:
    """Join the outputs for several pictures. Qwen3-VL's deep features come layer by layer."""
    return list(map(_joined, zip(*parts, strict=True))) if name == "deepstack_features" else _joined(parts)


def plain_inputs(
    vision: Vision | None, module: Any, ids: Tensor, prompts: Sequence[Request | TrainSample]
) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Give the arguments that carry these rows, and their pictures if they have any, into the model's own code."""
    if vision and any(prompt.images for prompt in prompts):
        return vision.for_plain_pass(module, ids, prompts)
    return contextlib.nullcontext({"input_ids": ids})


def tuned_inputs(
    decoder: Any, ids: Tensor, positions: Tensor, added: PictureInputs | None
) -> dict[str, Tensor]:
    """Give the arguments that carry [tokens] into a decoder. `ids` may be `keys`."""
    if added is None:
        return {"input_ids": ids[None], "position_ids": positions[None]}
    embedded = decoder.get_input_embeddings()(ids.clamp(min=0))
    if added.states is not None:
        embedded = embedded.index_copy(0, added.places, added.states.to(embedded.dtype))
    rotary = positions if added.rotary is None else added.rotary
    return {"inputs_embeds": embedded[None], "position_ids": rotary.unsqueeze(-2)}


def with_trial_picture(sample: TrainSample, processor: Processor) -> TrainSample:
    """Open a start-up check's prompt with a picture. It is wide, so that rows and columns cannot be confused."""
    from PIL import Image

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (56, 224, 3), np.uint8))
    image.save(file := io.BytesIO(), "PNG")
    picture = Picture(hashlib.sha256(file.getvalue()).hexdigest(), image.size, "png", data=file.getvalue())
    return replace(sample, prompt_ids=processor.ids(picture) + sample.prompt_ids, images=(picture,))
