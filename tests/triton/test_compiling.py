"""Compiles the Triton kernels, because the interpreter accepts much that the compiler refuses.

Compiling needs no GPU, but it needs a process without the interpreter, so the test runs this file as a script.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.long), 90])
def test_every_kernel_compiles_and_fits_a_small_gpus_shared_memory(capability, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.triton.test_compiling", str(capability)]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    compiled = [line.split() for line in run.stdout.splitlines()]
    assert {name for name, _ in compiled} == {
        "_attend",
        "_join",
        "_add_and_norm",
        "_gate",
        "_rotate",
        "_store",
        "_multiply",
        "_multiply_floats",
        "_add_splits",
        "_widen",
        "_shrink",
        "_expand",
        "_norm",
        "_turn_both",
        "_route",
        "_combine",
        "_round_rows",
        "_sample",
    }
    assert max(int(size) for _, size in compiled) <= 99 << 10


def compile_what_a_layer_launches(capability):
    """Prints the name and the bytes of shared memory of each kernel that a decoder layer launches."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    from quartet_server.kernels import sampling
    from quartet_server.kernels.backend import Attention, KvShape, LlamaPass, LlamaWeights, Projection
    from quartet_server.kernels.batch import Batch, Span
    from quartet_server.kernels.cuda import elementwise, routing
    from quartet_server.kernels.cuda.backend import CudaBackend
    from quartet_server.kernels.fp8 import FP8
    from quartet_server.kernels.int8 import Int8
    from quartet_server.kernels.quantized import Encoding
    from tests.unit.kernels.test_native import quantized_weight

    class AbsentGpu:
        """As much of a driver as the JIT asks, so that it specialises each kernel for its arguments as on a GPU."""

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    run = JITFunction.run

    def compile_instead(kernel, *arguments, grid, warmup, **options):
        print(kernel.__name__, run(kernel, *arguments, grid=grid, warmup=True, **options).metadata.shared)

    def projection(outputs, inputs, biased):
        return Projection(torch.ones(outputs, inputs), torch.ones(outputs) if biased else None)

    triton.runtime.driver.set_active(AbsentGpu())
    JITFunction.run = compile_instead
    for dtype, kv_dtype, head_size, attention, head_norm in [
        (torch.bfloat16, torch.bfloat16, 128, Attention(0.1), None),
        (torch.bfloat16, FP8, 128, Attention(0.1), None),
        (torch.float16, torch.float16, 256, Attention(0.1, window=512, softcap=30.0), torch.ones(256)),
        (torch.bfloat16, torch.bfloat16, 64, Attention(0.1, chunk=512, sinks=torch.ones(4)), None),
        (torch.float32, torch.float32, 12, Attention(0.1, causal=False), None),
    ]:
        backend = CudaBackend(torch.device("cpu"), dtype, dtype, page_size=64, step_tokens=100, rounding=Int8())
        biased = head_norm is not None
        weights = LlamaWeights(
            attention_norm=torch.ones(256),
            qkv=projection(6 * head_size, 256, biased),
            query_norm=head_norm,
            key_norm=head_norm,
            out=projection(256, 4 * head_size, biased),
            feed_forward_norm=torch.ones(256),
            gate=projection(256, 256, biased),
            up=projection(256, 256, biased),
            down=projection(256, 256, biased),
            heads=4,
            epsilon=1e-5,
            attention=attention,
        )
        layers = backend.llama_layers(1, [weights].__getitem__)
        pool = backend.pool(KvShape(1, 1, head_size), 16, kv_dtype)
        for rows in (1, 100):
            angles = torch.ones(rows, head_size, dtype=dtype)
            batch = Batch([Span(range(16), rows, 1000)], 64)
            layers(torch.ones(rows, 256, dtype=dtype), LlamaPass((angles, angles), pool, batch, torch.arange(rows)))
    backend = CudaBackend(torch.device("cpu"), torch.bfloat16, torch.bfloat16, page_size=64, step_tokens=100)
    for encoding in get_args(Encoding):
        backend.matrix(Projection(quantized_weight(encoding, 64, 600)))(torch.ones(1, 600).bfloat16())
    backend.matrix(Projection(quantized_weight("uint4", 64, 64))).rows(torch.tensor([0]))
    for weight in (torch.ones(64, 64), quantized_weight("fp8", 64, 64)):
        group = backend.matrix_group(3, lambda _, weight=weight: Projection(weight, torch.ones(64)))
        group(torch.ones(100, 64).bfloat16(), torch.ones(3, dtype=torch.int32))
    heads = torch.ones(1, 8, 3, 96).bfloat16()
    elementwise.norm(heads, heads[0, 0, 0], elementwise.NormForm(1e-5, 1, rounds_first=True))
    elementwise.rotated(heads, heads, heads[0, :1, :, :24], heads[0, :1, :, :24], 48)
    routed = routing.route(heads[0, 0], torch.ones(3, 2, dtype=torch.int64), range(4))
    routing.combine(routed.inputs, routed, torch.ones(3, 2))
    backend.matrix(projection(64, 64, biased=False).as_layer("layer"))
    backend.adapters.pack({})
    backend.to_fp8(torch.ones(1, 14336).bfloat16())
    sampling.sample_in_triton(torch.ones(1, 128_256), [sampling.SamplingParams(1)])


if __name__ == "__main__":
    compile_what_a_layer_launches(int(sys.argv[1]))
