"""A checkpoint's quantised weights, laid out in panels. `Quantization` in `src/api.h` has the layout."""

import torch
from torch import Tensor
from torch.nn import functional

from quartet_server.kernels.cpu.arena import Arena
from quartet_server.kernels.cpu.binding import Kernels
from quartet_server.kernels.quantized import QuantizedWeight, code_bits


def in_panels(sources: list[Tensor], panel_width: int) -> Tensor:
    """Turns [outputs, depth] into [panels, depth, panel width]. Two sources each get half of every panel's columns."""
    columns = panel_width // len(sources)
    padded = [functional.pad(source, (0, 0, 0, -len(source) % columns)) for source in sources]
    return torch.cat([source.unflatten(0, (-1, columns)).mT for source in padded], dim=2).contiguous()


class QuantizedPanels(torch.nn.Module):
    """The memory of one weight, or of a gate and its values, which must be quantised alike."""

    def __init__(self, kernels: Kernels, arena: Arena, weights: list[QuantizedWeight]) -> None:
        super().__init__()
        first = weights[0]
        _check(weights)
        width = kernels.panel_width

        def kept(tensor: Tensor) -> Tensor:
            return torch.nn.Buffer(arena.zeros(tensor.shape, tensor.dtype).copy_(tensor))

        codes = in_panels([weight.codes for weight in weights], width)
        if code_bits(first.encoding) == 4:
            codes = codes[..., : width // 2] | codes[..., width // 2 :] << 4
        zeros = [weight.zeros for weight in weights if isinstance(weight.zeros, Tensor)]
        self.codes = kept(codes)
        self.groups = kept(first.groups.int())
        self.scales = kept(in_panels([weight.scales for weight in weights], width))
        self.zeros = kept(in_panels(zeros, width).to(torch.uint8)) if zeros else None
        self.factors = kept(in_panels([weight.factors[:, None] for weight in weights], width).float())
        self.struct = kernels.struct(
            "Quantization",
            **{
                name: kernels.unchecked_pointer(getattr(self, name))
                for name in ("groups", "scales", "zeros", "factors")
            },
            group_count=first.scales.shape[1],
            zero=first.zeros if isinstance(first.zeros, int) else 0,
            scale_dtype=kernels.dtypes[self.scales.dtype],
            encoding=kernels.encodings[first.encoding],
        )


def _check(weights: list[QuantizedWeight]) -> None:
    """Refuses a weight that would lead the kernel outside its memory."""
    for weight in weights:
        outputs, inputs = weight.shape
        count = weight.scales.shape[1]
        by_group = [weight.scales, *([] if isinstance(weight.zeros, int) else [weight.zeros])]
        fits = all(tensor.shape == (outputs, count) for tensor in by_group) and weight.factors.shape == (outputs,)
        has_types = weight.codes.dtype == torch.uint8 and weight.scales.is_floating_point()
        groups = weight.groups
        if not (fits and has_types and groups.shape == (inputs,) and groups.min() >= 0 and groups.max() < count):
            raise ValueError(f"The scales and groups of a quantised weight of {tuple(weight.shape)} do not fit it.")
