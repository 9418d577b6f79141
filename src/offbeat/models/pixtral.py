"""Writes a picture's tokens for Mistral's vision models. transformers' own processor for them needs torchvision."""

from typing import Any

import transformers


class PixtralProcessor(transformers.ProcessorMixin):
    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        chat_template: str | None = None,
        patch_size: int = 16,
        spatial_merge_size: int = 1,
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)
        self.image_token, self.image_token_id = "[IMG]", tokenizer.convert_tokens_to_ids("[IMG]")
        self.side = patch_size * spatial_merge_size  # of the square of pixels that one token stands for

    def _process_images(self, images: Any, **options: Any) -> Any:
        return super()._process_images(images, **options | {"patch_size": self.side})

    def replace_image_token(self, image_inputs: Any, image_idx: int, **_: Any) -> str:
        """Write the grid line by line. Two lines of one token are [IMG][IMG_BREAK][IMG][IMG_END]."""
        lines, columns = (int(pixels) // self.side for pixels in image_inputs["image_sizes"][image_idx])
        return "[IMG_BREAK]".join(["[IMG]" * columns] * lines) + "[IMG_END]"
