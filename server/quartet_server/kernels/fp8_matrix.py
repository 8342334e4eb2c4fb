"""Products in FP8, which GPUs from Ada on do twice as fast as those in 16 bits."""

from collections.abc import Callable

import torch
from torch import Tensor

from quartet_server.kernels.backend import Matrix
from quartet_server.kernels.fp8 import FP8
from quartet_server.kernels.quantized import QuantizedWeight
from quartet_server.kernels.transfer import upload_weight


class Fp8Matrix(Matrix):
    """Each row of the inputs has a scale of its own, so no answer depends on its neighbours."""

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
        to_fp8: Callable[[Tensor], tuple[Tensor, Tensor]],
    ) -> None:
        super().__init__()
        self.codes = torch.nn.Buffer(upload_weight(weight.codes, device, torch.uint8))
        self.scales = torch.nn.Buffer((weight.scales[:, 0].float() * weight.factors).to(device))
        self.bias = None if bias is None else torch.nn.Buffer(bias)
        self._dtype = dtype
        self._to_fp8 = to_fp8

    @staticmethod
    def takes(weight: QuantizedWeight) -> bool:
        """torch's product has one scale for each output, and needs sides that are multiples of 16."""
        has_row_scales = weight.tables.keys() == {"scales"} and weight.scales.shape[1] == 1
        return weight.encoding == "fp8" and has_row_scales and not any(side % 16 for side in weight.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        shape = (*inputs.shape[:-1], len(self.codes))
        if not inputs.numel():
            return inputs.new_empty(shape)
        rows, row_scales = self._to_fp8(inputs.reshape(-1, inputs.shape[-1]))
        weights = self.codes.view(FP8).T
        return torch._scaled_mm(rows, weights, row_scales, self.scales[None], self.bias, out_dtype=self._dtype).view(
            shape
        )

    def rows(self, ids: Tensor) -> Tensor:
        return (self.codes[ids].view(FP8).float() * self.scales[ids, None]).to(self._dtype)
