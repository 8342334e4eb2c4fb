"""Finds a checkpoint's quantised weights. Each is several tensors, and goes by the name it would have in floats."""

import re
from collections.abc import Collection

from quartet_server.models.errors import LoadError

# The suffixes of a layer's tensors. It is quantised if it has one of the first kind.
_MARKS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
_PARTS = (
    *_MARKS,
    *("weight", "qzeros", "scales", "g_idx"),
    *("weight_zero_point", "weight_shape", "weight_g_idx", "weight_global_scale", "weight_scale_2"),
)
_ACTIVATION_SCALES = (
    *("input_scale", "input_global_scale", "input_zero_point", "output_scale", "activation_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale"),
)
# A stack of experts is a parameter and no layer, so its tensors' suffixes follow an underscore.
_STACK_PART = re.compile(r"(.*_proj)_(?!bias$)(\w+)")
_STACK_SUFFIXES = {
    **{suffix: suffix for suffix in ("blocks", "scales", "weight_scale", "weight_scale_inv", "weight_scale_2")},
    **{"scale": "weight_scale", "scale_inv": "weight_scale_inv"},
}


class QuantizedLayers:
    """Sorts the names of a quantised checkpoint's tensors."""

    def __init__(self, names: Collection[str]) -> None:
        self.parts: dict[str, dict[str, str]] = {}
        """Each quantised weight's tensors, by their suffixes."""
        self.plain_names: list[str] = []
        layers = {name.rpartition(".")[0] for name in names if name.rpartition(".")[2] in _MARKS}
        stacks = {match[1] for match in map(_STACK_PART.fullmatch, names) if match and match[2] in _STACK_SUFFIXES}
        for name in names:
            layer, _, suffix = name.rpartition(".")
            in_stack = _STACK_PART.fullmatch(name)
            stack, stack_suffix = in_stack.groups() if in_stack else ("", "")
            if layer in layers and suffix in _PARTS:
                self.parts.setdefault(f"{layer}.weight", {})[suffix] = name
            elif name in stacks:
                self.parts.setdefault(name, {})["weight"] = name
            elif stack_suffix in _STACK_SUFFIXES:
                self.parts.setdefault(stack, {})[_STACK_SUFFIXES[stack_suffix]] = name
            elif suffix in _ACTIVATION_SCALES or stack_suffix in _ACTIVATION_SCALES:
                continue
            elif (layer in layers and suffix != "bias") or stack in stacks:
                raise LoadError(f"The checkpoint's {name} is part of a kind of quantisation that is not supported.")
            else:
                self.plain_names.append(name)
