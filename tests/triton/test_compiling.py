"""The interpreter takes much that the compiler refuses. Compiling needs no GPU, but a process of its own."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.long), 90])
def test_every_kernel_compiles_and_fits_a_small_gpus_shared_memory(capability, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([sys.executable, __file__, str(capability)], env=environment, capture_output=True, text=True)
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
    }
    assert max(int(size) for _, size in compiled) <= 99 << 10


def compile_what_a_layer_launches(capability):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    from quartet_server.kernels.backend import Attention, KvShape, LlamaPass, LlamaWeights, Projection
    from quartet_server.kernels.batch import Batch, Span
    from quartet_server.kernels.cuda.backend import CudaBackend
    from quartet_server.kernels.int8 import Int8

    def compile_instead(kernel, *arguments, grid, warmup, **options):
        given = list(zip(kernel.params, arguments, strict=True))
        constants = {it.name: value for it, value in given if it.is_constexpr or value is None}
        types = {it.name: "constexpr" if it.name in constants else mangle_type(value) for it, value in given}
        aligned = {(it.num,): [["tt.divisibility", 16]] for it, value in given if torch.is_tensor(value)}
        source = triton.compiler.ASTSource(kernel, types, constants, aligned)
        print(kernel.__name__, triton.compile(source, GPUTarget("cuda", capability, 32), options).metadata.shared)

    JITFunction.run = compile_instead
    for dtype, size, attention, extra in [
        (torch.bfloat16, 128, Attention(0.1), None),
        (torch.float16, 256, Attention(0.1, window=512, softcap=30.0), torch.ones(256)),
        (torch.float32, 12, Attention(0.1, causal=False), None),
    ]:
        backend = CudaBackend(torch.device("cpu"), dtype, dtype, 64, 100, int8=Int8())
        qkv, out, square = (
            Projection(torch.ones(*shape), None if extra is None else torch.ones(shape[0]))
            for shape in ((6 * size, 256), (256, 4 * size), (256, 256))
        )
        norm = torch.ones(256)
        weights = LlamaWeights(norm, qkv, extra, extra, out, norm, square, square, square, 4, 1e-5, attention)
        layers, pool = backend.llama_layers(1, [weights].__getitem__), backend.pool(KvShape(1, 1, size), 16, dtype)
        for rows in (1, 100):
            angles, batch = torch.ones(rows, size, dtype=dtype), Batch([Span(range(16), rows, 1000)], 64)
            layers(torch.ones(rows, 256, dtype=dtype), LlamaPass((angles, angles), pool, batch, torch.arange(rows)))


if __name__ == "__main__":
    compile_what_a_layer_launches(int(sys.argv[1]))
