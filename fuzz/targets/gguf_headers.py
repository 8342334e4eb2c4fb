"""The headers of GGUF files, and the configs that are made from them."""

import contextlib
import struct
from collections.abc import Iterator

from fuzz.targets import Target
from quartet_server.models.errors import LoadError
from quartet_server.models.gguf.config import read_config
from quartet_server.storage.gguf_format import parse_gguf_header
from quartet_server.storage.safetensors_format import DamagedFileError

_TENSOR_BYTES = 4096


def check(data: bytes) -> None:
    size = len(data) + _TENSOR_BYTES
    with contextlib.suppress(DamagedFileError, LoadError):
        header = parse_gguf_header(data, size)
        if header is None:
            return
        assert parse_gguf_header(header.data[:-1], size) is None
        for tensor in header.tensors.values():
            assert len(header.data) <= tensor.start <= tensor.start + tensor.size <= size
        read_config(header.metadata, header.tensors)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def seeds() -> Iterator[bytes]:
    counts = {"block_count": 1, "embedding_length": 32, "attention.head_count": 2, "feed_forward_length": 32}
    tensors = [
        _string("token_embd.weight") + struct.pack("<IQQIQ", 2, 32, 4, 8, 0),
        _string("blk.0.attn_norm.weight") + struct.pack("<IQIQ", 1, 32, 0, 160),
    ]
    for name in ("llama", "gemma3"):
        keys = [
            _string("general.architecture") + struct.pack("<I", 8) + _string(name),
            _string("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 2) + _string("a") + _string("b"),
            _string(f"{name}.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, 1e-5),
            _string(f"{name}.context_length") + struct.pack("<IQ", 10, 64),
            *(_string(f"{name}.{key}") + struct.pack("<II", 4, count) for key, count in counts.items()),
        ]
        yield b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join(keys + tensors)


TARGET = Target(check, seeds)
