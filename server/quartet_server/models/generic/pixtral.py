"""Stands in for Pixtral's and Mistral 3's processor, which transformers cannot import without torchvision."""

from dataclasses import dataclass
from typing import Any


@dataclass
class PixtralProcessor:
    """The fields are those of transformers' class. An image's tokens are written row by row."""

    image_processor: Any
    tokenizer: Any
    patch_size: int = 16
    spatial_merge_size: int = 1
    image_token: str = "[IMG]"
    image_break_token: str = "[IMG_BREAK]"
    image_end_token: str = "[IMG_END]"

    @staticmethod
    def get_attributes() -> list[str]:
        return ["image_processor", "tokenizer"]

    def __call__(self, text: list[str], images: Any, **options: Any) -> dict[str, Any]:
        """Takes one text, which has a token for each image."""
        side = self.patch_size * self.spatial_merge_size
        pixels = self.image_processor(images, patch_size=side, return_tensors="pt")
        prompt, *texts_after = text[0].split(self.image_token)
        for (rows, columns), after in zip((pixels["image_sizes"] // side).tolist(), texts_after, strict=True):
            prompt += self.image_break_token.join([self.image_token * columns] * rows) + self.image_end_token + after
        return {**self.tokenizer([prompt], **options), **pixels}
