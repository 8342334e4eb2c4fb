"""Python's view of the native kernels comes from `api.h`, and cannot drift from it."""

import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
import torch

from quartet_server.kernels.backend import ACTIVATIONS
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.binding import Header, Kernels
from quartet_server.kernels.cpu.blocks import GateActivation
from quartet_server.kernels.cpu.resizing import resize
from quartet_server.kernels.int8 import GROUP
from quartet_server.kernels.sampling import SamplingParams, sample_natively


@pytest.fixture
def kernels():
    return library.load("baseline")


def with_edited_header(old, new):
    """The baseline build, as Python would see it after one edit to the header."""
    text = library.HEADER_PATH.read_text()
    assert text.count(old) == 1
    return Kernels(Header(text.replace(old, new)), library.available()["baseline"])


def test_a_field_added_to_the_header_appears_in_python():
    edited = with_edited_header("} WeightRows;", "  int32_t added;\n} WeightRows;")
    assert edited.struct("WeightRows", data=edited.null, stride=1, added=7).added == 7


def test_a_field_that_python_does_not_fill_is_an_error():
    edited = with_edited_header("} Filter;", "  int32_t added;\n} Filter;")
    with pytest.raises(TypeError, match="added"):
        resize(edited, np.zeros((1, 4, 4), np.uint8), 2, 2, "bicubic")


def test_a_sampling_option_that_python_lacks_is_an_error():
    edited = with_edited_header("} SamplingParams;", "  double added;\n} SamplingParams;")
    with pytest.raises(AttributeError, match="added"):
        sample_natively(edited, torch.zeros(1, 4), [SamplingParams(0)])


def test_an_enum_member_added_to_the_header_appears_in_python():
    edited = with_edited_header("kInt8,", "kInt8, kFloat64,")
    assert edited.dtypes[torch.float64] == edited.dtypes[torch.int8] + 1


def test_a_signature_comes_from_the_header():
    edited = with_edited_header("qt_set_threads(int32_t threads)", "qt_set_threads(int32_t threads, int32_t added)")
    with pytest.raises(TypeError, match="expects 2 arguments"):
        edited.api.qt_set_threads(1)


def test_a_build_from_another_header_is_refused(kernels, tmp_path, monkeypatch):
    edited = tmp_path / "api.h"
    edited.write_text(library.HEADER_PATH.read_text().replace("} Filter;", "  int32_t added;\n} Filter;"))
    monkeypatch.setattr(library, "HEADER_PATH", edited)
    with pytest.raises(RuntimeError, match="Rebuild"):
        library.load.__wrapped__("baseline")


def test_what_the_torch_path_states_for_itself_agrees_with_the_header(kernels):
    assert set(kernels.header.fields("SamplingParams")) == set(SamplingParams._fields)
    assert set(kernels.activations) == {"identity", *ACTIVATIONS, *get_args(GateActivation)}
    assert kernels.api.kGroup == GROUP


def test_the_compiler_lays_out_every_type_as_cffi_does(kernels):
    ffi = kernels.header.ffi
    type_names, _, _ = ffi.list_types()
    assert "LlamaLayer" in type_names
    lines = ["#include <cstddef>", f'#include "{library.HEADER_PATH}"']
    for name in type_names:
        lines.append(f"static_assert(sizeof({name}) == {ffi.sizeof(name)});")
        if ffi.typeof(name).kind == "struct":
            for field in kernels.header.fields(name):
                lines.append(f"static_assert(offsetof({name}, {field}) == {ffi.offsetof(name, field)});")
    command = ["c++", "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
    compiler = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert compiler.returncode == 0, compiler.stderr


def test_an_array_of_another_type_or_with_gaps_is_refused(kernels):
    wide = kernels.array_pointer(np.zeros(4, np.int64))
    with pytest.raises(TypeError, match="int32_t"):
        kernels.struct("Filter", starts=wide, weights=kernels.null, outputs=4, taps=1)
    with pytest.raises(ValueError, match="contiguous"):
        kernels.array_pointer(np.zeros(4, np.int32)[::2])


def test_the_torch_path_needs_no_cffi():
    program = """
import sys
sys.modules["cffi"] = sys.modules["_cffi_backend"] = None
import torch
from quartet_server.kernels import choice, sampling
from quartet_server.kernels.cpu import library, resizing
library.available = dict
choice.select_backend(torch.device("cpu"), None, torch.float32)
assert sampling.sample(torch.eye(3), [sampling.SamplingParams(0)] * 3).tolist() == [0, 1, 2]
"""
    python = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert python.returncode == 0, python.stderr
