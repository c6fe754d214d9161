"""Other 4-bit kernels, as replacements for a bias-free `nn.Linear`."""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor, nn

GROUP_SIZE = 128  # the size at which these kernels are fastest, and for which their authors publish figures


def _quantize_rtn(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return codes, and scales [rows, groups], with `weight = (codes - 8) * scales`."""
    groups = weight.unflatten(1, (-1, GROUP_SIZE))
    scales = groups.abs().amax(2, keepdim=True) / 7
    return (groups / scales + 8).round().clamp(0, 15).to(torch.uint8).flatten(1), scales[..., 0]


class TorchInt4Linear(nn.Module):
    """The kernel of torchao's int4."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        codes, scales = _quantize_rtn(weight)
        self.codes = nn.Buffer(torch.ops.aten._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8))
        self.scales = nn.Buffer(torch.stack([scales.T, torch.zeros_like(scales.T)], 2).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        y = torch.ops.aten._weight_int4pack_mm(x.reshape(-1, x.shape[-1]), self.codes, GROUP_SIZE, self.scales)
        return y.view(*x.shape[:-1], -1)


def make_gemlite_linear(weight: Tensor) -> nn.Module:
    from gemlite import DType, GemLiteLinear

    codes, scales = _quantize_rtn(weight)
    row_count, column_count = weight.shape
    layer = GemLiteLinear(4, GROUP_SIZE, column_count, row_count, input_dtype=DType.BF16, output_dtype=DType.BF16)
    layer.pack(codes, scales.contiguous(), torch.full_like(scales, 8))
    return layer


def make_bitsandbytes_linear(weight: Tensor) -> nn.Module:
    """NF4 with double quantization, as in QLoRA."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    row_count, column_count = weight.shape
    layer = Linear4bit(column_count, row_count, bias=False, compute_dtype=weight.dtype, quant_type="nf4", device="meta")
    layer.weight = Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer).to(weight.device)
    return layer


PEERS: dict[str, Callable[[Tensor], nn.Module]] = {
    "torch-int4": TorchInt4Linear,
    "gemlite": make_gemlite_linear,
    "bitsandbytes": make_bitsandbytes_linear,
}


def list_installed_peers() -> list[str]:
    return [name for name in PEERS if name == "torch-int4" or importlib.util.find_spec(name)]
