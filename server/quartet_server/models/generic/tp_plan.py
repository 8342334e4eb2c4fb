"""Reads transformers' plan for tensor parallelism, and says how each of a model's linear layers is cut."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import Enum, auto
from fnmatch import fnmatch
from typing import Any


class Cut(Enum):
    """A way to cut a linear layer. One that has none is whole on every rank."""

    OUTPUTS = auto()
    """Each rank computes, and keeps, its share of the outputs."""
    KV_HEADS = auto()
    """The same, but by whole heads, which are repeated if there are fewer of them than ranks."""
    INPUTS = auto()
    """Each rank takes its share of the inputs, and the results are summed."""
    GATHERED = auto()
    """Each rank computes its share of the outputs, and gets all of them. That suits any layer, but costs a sum."""


def plan_cuts(model: Any, kv_heads: Mapping[str, int]) -> dict[str, Cut]:
    """Returns the cut of each linear layer that has one. `kv_heads` has an entry for each attention module.

    A block is cut as in Megatron-LM if the plan has plain columns and rows for it, and is gathered otherwise.
    """
    plan = model.config.get_text_config().base_model_tp_plan or {}
    styles_by_block: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, _ in model.named_modules():
        style = next((plan[pattern] for pattern in plan if fnmatch(name, f"*.{pattern}")), "")
        if "colwise" in style or "rowwise" in style:
            styles_by_block[block_of(name)][name] = style
    cuts = {}
    for block, styles in styles_by_block.items():
        is_plain = set(styles.values()) == {"colwise", "rowwise"}
        for name, style in styles.items():
            if not is_plain:
                cuts[name] = Cut.GATHERED
            elif style == "rowwise":
                cuts[name] = Cut.INPUTS
            else:
                is_kv = block in kv_heads and name.endswith(("k_proj", "v_proj"))
                cuts[name] = Cut.KV_HEADS if is_kv else Cut.OUTPUTS
    return cuts


def block_of(layer: str) -> str:
    return layer.rpartition(".")[0]


def gathering(cuts: Mapping[str, Cut], blocks: Collection[str]) -> dict[str, Cut]:
    """Returns the cuts with the layers of these blocks gathered."""
    return {name: Cut.GATHERED if block_of(name) in blocks else cut for name, cut in cuts.items()}
