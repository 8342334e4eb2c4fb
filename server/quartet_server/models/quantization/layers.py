"""Finds a checkpoint's quantised weights. Each is several tensors, and goes by the name it would have in floats."""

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


class QuantizedLayers:
    """Sorts the names of a quantised checkpoint's tensors."""

    def __init__(self, names: Collection[str]) -> None:
        self.parts: dict[str, dict[str, str]] = {}
        """Each quantised weight's tensors, by their suffixes."""
        self.plain_names: list[str] = []
        layers = {name.rpartition(".")[0] for name in names if name.rpartition(".")[2] in _MARKS}
        for name in names:
            layer, _, suffix = name.rpartition(".")
            stack, _, stack_suffix = name.rpartition("_")
            if layer in layers and suffix in _PARTS:
                self.parts.setdefault(f"{layer}.weight", {})[suffix] = name
            elif stack_suffix in ("blocks", "scales") and f"{stack}_blocks" in names:  # gpt-oss's stacks of experts
                self.parts.setdefault(stack, {})[stack_suffix] = name
            elif suffix in _ACTIVATION_SCALES:
                continue
            elif (layer in layers and suffix != "bias") or suffix.endswith(("proj_scale", "proj_scale_inv")):
                raise LoadError(f"The checkpoint's {name} is part of a kind of quantisation that is not supported.")
            else:
                self.plain_names.append(name)
