"""Python's side of `src/api.h`. cffi reads the header, so no struct, enum or signature is written out a second time.

The kernels are opened as a plain shared library, which links to neither Python nor libtorch. Two things follow for
whoever calls them:

- A pointer keeps nothing alive, nor does a struct that holds one. Keep the tensor or array while C++ may use it.
- A call releases the GIL, so other threads run, and may drop their references, while it lasts.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Pointer: TypeAlias = Any
"""A cffi pointer to a tensor's or an array's memory."""

Struct: TypeAlias = Any
"""A cffi pointer to one of the header's structs, which it owns. `struct[0]` is the value, to copy into another."""

# These parts of the header are for the compiler alone. cffi has no preprocessor, and refuses any other directive.
_COMPILER_ONLY = re.compile(r"^(#pragma once|#include .*|#define EXPORT .*|EXPORT )", re.MULTILINE)


class Header:
    """The declarations of `api.h`, which all builds share."""

    def __init__(self, text: str) -> None:
        import cffi  # type: ignore[import-untyped]  # here, because a machine without a native build need not have it

        self.ffi = cffi.FFI()
        self.ffi.cdef(_COMPILER_ONLY.sub("", text))

    def fields(self, struct: str) -> list[str]:
        """The names of a struct's fields, in their order."""
        return [name for name, _ in self.ffi.typeof(struct).fields]

    def members(self, enum: str) -> dict[str, int]:
        """An enum's members under Python's names: `kGeluPytorchTanh` is "gelu_pytorch_tanh"."""
        members = {}
        for name, value in self.ffi.typeof(enum).relements.items():
            words = re.findall("[A-Z][^A-Z]*", name)
            members["_".join(words).lower()] = value
        return members


class Kernels:
    """One loaded build of the native kernels, with the means to make their arguments."""

    def __init__(self, header: Header, path: Path) -> None:
        self.header = header
        self._ffi = header.ffi
        # cffi closes a library when Python exits, which would unmap the code that the pool's threads still run.
        self.api = self._ffi.dlopen(str(path), os.RTLD_NOW | os.RTLD_NODELETE)
        """The header's functions and constants."""
        self.null: Pointer = self._ffi.NULL
        self.panel_width: int = self.api.qt_panel_width()
        self.dtypes: dict[torch.dtype, int] = {
            getattr(torch, name): value for name, value in header.members("Dtype").items()
        }
        self.activations = header.members("Activation")
        self.encodings = header.members("Encoding")
        self.gatings = header.members("Gating")
        self.rotary_pairs = header.members("RotaryPairs")
        self.recurrences = header.members("Recurrence")
        self._array_types = {np.dtype(name): self._ffi.typeof(f"{name}_t[]") for name in ("uint8", "int32", "int64")}
        self._struct_types: dict[str, tuple[Any, int]] = {}

    def struct(self, name: str, /, **fields: object) -> Struct:
        """A new struct. Every field must be given, so that one which is added to the header cannot go unnoticed."""
        if name not in self._struct_types:
            self._struct_types[name] = (self._ffi.typeof(f"{name}*"), len(self.header.fields(name)))
        pointer_type, field_count = self._struct_types[name]
        if len(fields) != field_count:
            raise TypeError(f"{name} has the fields {self.header.fields(name)}, not {list(fields)}.")
        return self._ffi.new(pointer_type, fields)

    def allocator(self, name: str) -> Callable[[], Struct]:
        """A function that makes a struct of zeros and null pointers. It is quicker than `struct`, for a hot path."""
        return partial(self._ffi.new, self._ffi.typeof(f"{name}*"))

    def struct_array(self, name: str, values: list[Any]) -> Struct:
        """A new array of copies of the values, which are structs' values, or tuples in the order of the fields."""
        return self._ffi.new(name + "[]", values)

    def pointer(self, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Pointer:
        """The tensor's memory, once it is known to be what the kernel will take it for. C++ checks nothing."""
        if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous() or not tensor.is_cpu:
            raise ValueError(
                f"Expected a dense {dtype} tensor of {shape}, not {tensor.dtype} of {tuple(tensor.shape)}."
            )
        return self.null + tensor.data_ptr()  # several times as quick as `ffi.cast`

    def unchecked_pointer(self, tensor: Tensor | None) -> Pointer:
        """The memory of a tensor whose layout the caller already knows. None gives a null pointer."""
        return self.null if tensor is None else self.null + tensor.data_ptr()

    def array_pointer(self, array: npt.NDArray[np.uint8 | np.int32 | np.int64]) -> Pointer:
        """A contiguous array's memory. The pointer has the array's type, so cffi refuses it in place of another."""
        return self._ffi.from_buffer(self._array_types[array.dtype], array)
