"""Wraps a vision model's processor, which says what tokens stand for a picture and makes its pixel values."""

import copy
import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import transformers

from offbeat.chat import probing
from offbeat.config import ModelSettings
from offbeat.config.fields import suggest
from offbeat.errors import InputError
from offbeat.models.loading import load_published_config
from offbeat.models.pixtral import PixtralProcessor
from offbeat.models.sources import base_of, find_file, opening
from offbeat.samples import Picture


class Processor:
    def __init__(self, own: Any, options: dict[str, Any], image_token_id: int) -> None:
        """`own` is transformers' processor, and `options` go to its image processor."""
        self.own, self.options, self.image_token_id = own, options, image_token_id
        self.token: str = own.image_token  # what a chat template writes for a picture
        self.template = probing.showing_pictures(own.tokenizer, own.chat_template, self.token)
        self._tokens_for = functools.cache(self._find_tokens)

    def __deepcopy__(self, memo: object) -> "Processor":
        return self  # it never changes

    def inputs(self, image: Any, **options: Any) -> Any:
        """Process one PIL image, as a prompt that holds nothing else."""
        options |= {"add_special_tokens": False, "images_kwargs": dict(self.options)}
        return self.own(text=[self.token], images=[[image]], **options)

    def _find_tokens(self, size: tuple[int, int]) -> tuple[str, list[int]]:
        from PIL import Image

        found = self.inputs(Image.new("RGB", size), return_text_replacement_offsets=True)
        return found["text_replacement_offsets"][0][0]["replacement"], list(found["input_ids"][0])

    def ids(self, picture: Picture) -> list[int]:
        """Give the tokens that stand for a picture, which depend only on its size."""
        return self._tokens_for(picture.size)[1]

    def count(self, picture: Picture) -> int:
        """Count the placeholders among them, whose states the vision tower supplies."""
        return self.ids(picture).count(self.image_token_id)

    def expand(self, text: str, images: Sequence[Picture]) -> str:
        """Write each picture's tokens in the place that the chat template has left for it."""
        pieces = text.split(self.token)
        if len(pieces) != len(images) + 1:
            raise ValueError(f"it writes {self.token} {len(pieces) - 1} times for {len(images)} pictures")
        tokens = [self._tokens_for(picture.size)[0] for picture in images]
        return "".join(itertools.chain(*zip(pieces, [*tokens, ""], strict=True)))


def add_processor(tokenizer: Any, settings: ModelSettings, origin: str) -> None:
    """Set `tokenizer.processor`, so that whatever encodes prompts or loads the model can take pictures too.

    `origin` names a row that has a picture.
    """
    published = load_published_config(settings)
    kind, is_vision = type(published), getattr(published, "vision_config", None) is not None
    if not is_vision:
        raise InputError(
            f"{origin} has a picture, but {settings.model} is a text model. Use a vision model, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct, or remove the pictures."
        )
    if not _takes_encoded_pictures(published) or kind not in transformers.PROCESSOR_MAPPING:
        raise InputError(
            f"{origin} has a picture, but offbeat cannot show pictures to a model of type {published.model_type} "
            f"with transformers {transformers.__version__}. Upgrade transformers, or use another model."
        )
    with opening(settings) as name:
        is_pixtral = published.vision_config.model_type == "pixtral"
        own, options = _load(
            PixtralProcessor if is_pixtral else transformers.PROCESSOR_MAPPING[kind],
            name,
            tokenizer,
            settings,
        )
        tokenizer.processor = Processor(own, options, published.image_token_id)


def _takes_encoded_pictures(published: Any) -> bool:
    """Tell whether the tower's output can be handed to the forward pass, where it replaces placeholder tokens."""
    wrapper = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(published), None)
    return (
        wrapper is not None
        and getattr(published, "image_token_id", None) is not None
        and "mm_encoder_outputs" in inspect.signature(wrapper.forward).parameters
    )


def _load(kind: Any, name: str, tokenizer: Any, settings: ModelSettings) -> tuple[Any, dict[str, Any]]:
    """Build the processor without its parts for video and sound, which would need torchvision."""

    class ForPictures(kind):
        def check_argument_for_proper_class(self, name: str, argument: Any) -> None:
            """Any part may be None."""

    if not (find_file(name, "preprocessor_config.json") or find_file(name, "processor_config.json")):
        name = base_of(name)
    given, arguments = settings.processor_kwargs or {}, inspect.signature(kind.__init__).parameters
    parts = kind.get_processor_dict(name)[0] | given | dict.fromkeys(kind.get_attributes())
    parts["tokenizer"] = copy.deepcopy(tokenizer)  # some processors change theirs
    # With PIL, a machine that has torchvision makes the same pixel values as one that lacks it.
    parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    own = ForPictures(**{key: value for key, value in parts.items() if key in arguments})
    options = {key: value for key, value in given.items() if key not in arguments}
    known = own.image_processor.valid_kwargs.__annotations__
    if unknown := options.keys() - known.keys():
        raise InputError(
            f"data.processor_kwargs.{min(unknown)} is no option of the processor of {settings.model}. "
            + suggest(min(unknown), known)
        )
    return own, options
