"""What the benchmarks of overheads share: a model that computes almost nothing, and each process's processor time."""

import statistics
from collections import Counter
from pathlib import Path

import psutil
import torch
import transformers
from servers import TEXT_MODEL

KINDS = ("gateway", "worker", "rank")


def save_hollow_llama(folder: Path, layers: int, kv_heads: int, head_size: int) -> dict[str, object]:
    """Saves a Llama of this KV shape whose matrices are tiny, with a real tokenizer. Returns its entry in `models`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=layers,
        num_attention_heads=kv_heads,
        num_key_value_heads=kv_heads,
        head_dim=head_size,
        max_position_embeddings=4096,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).to(torch.float16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {"name": "hollow", "uri": f"file://{folder}", "kvCache": {"prefixSize": 0}}


def microseconds_by_kind(server_pid: int) -> Counter[str]:
    """Returns the processor time that a server's gateways, workers and ranks have used so far."""
    used: Counter[str] = Counter()
    for process in psutil.Process(server_pid).children(recursive=True):
        for kind in KINDS:
            if any(word.startswith("quartet_server.") and word.endswith(kind) for word in process.cmdline()):
                times = process.cpu_times()
                used[kind] += round(1e6 * (times.user + times.system))
    return used


def spread(values: list[float], digits: int = 1) -> str:
    """Words the median of some rounds, with the least and the most."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
