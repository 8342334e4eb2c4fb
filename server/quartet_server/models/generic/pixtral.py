"""Stands in for Pixtral's and Mistral 3's processor, which transformers cannot import without torchvision."""

from dataclasses import dataclass
from typing import Any

from PIL import Image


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

    def __call__(self, text: list[str], images: list[Image.Image], **options: Any) -> dict[str, Any]:
        """Takes one image, and a text that has its token."""
        side = self.patch_size * self.spatial_merge_size
        pixels = self.image_processor(images, patch_size=side, return_tensors="pt")
        rows, columns = (pixels["image_sizes"][0] // side).tolist()
        placeholder = self.image_break_token.join([self.image_token * columns] * rows) + self.image_end_token
        return {**self.tokenizer([text[0].replace(self.image_token, placeholder)], **options), **pixels}
