"""The kinds of media that a request may hold, and what is particular to each."""

from typing import Literal, NamedTuple

from quartet_server.contract.roles import Role

MediaKind = Literal["image", "audio", "video"]


class Modality(NamedTuple):
    """One kind of media. A model's `Card` has its token for each."""

    stage: Role
    """The stage that encodes it."""
    name: str
    """What a model is said to take, or not to take."""
    files: str
    """What several files of it are called."""


MODALITIES: dict[MediaKind, Modality] = {
    "image": Modality(Role.VISUAL, "images", "images"),
    "audio": Modality(Role.AUDIO, "audio", "recordings"),
    "video": Modality(Role.VISUAL, "video", "videos"),
}
