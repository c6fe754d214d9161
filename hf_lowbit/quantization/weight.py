"""Quantization of a whole weight: one matrix, or the matrices of all experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from hf_lowbit.formats import HADAMARD_SIZE, BlockedWeight, Encoding, Layout, unpack_weight
from hf_lowbit.formats.dequantization import apply_transposed_transform, dequantize_in_stored_basis
from hf_lowbit.formats.packing import write_rows, write_transform
from hf_lowbit.formats.qtypes import QType, find_qtype

from .equalization import FloatMatrix, InputEqualization, compute_equalization, mask_zero_columns
from .hessian import HessianEstimate
from .rounding import RoundingOptions, get_compensation_span, round_rows
from .rounding_cpu import write_rounded
from .row_chunks import CHUNK_SIZE, ReleaseCallback, iterate_row_chunks

SMALL_WEIGHT_SIZE = 1 << 22  # a weight with fewer elements gets more bits in provisional quantization
COMPENSATION_RANK = 64  # of the Hessian that `quantize_weight` estimates from `samples`
_GPU_DEVICE_TYPES = ("cuda", "xpu")


def _quantize_matrix(
    destination: BlockedWeight,
    matrix: Tensor,
    equalization: InputEqualization | None,
    search: bool,
    release: ReleaseCallback | None,
) -> None:
    """Quantize the float `matrix` into `destination.data`."""
    layout, data = destination
    options = RoundingOptions(layout=layout, search=search)
    if equalization is not None:
        column_scale = equalization.column_scale.to(data.device)
        write_transform(layout, data, column_scale, permutation=None)
        if equalization.use_hadamard:
            options = replace(options, multiplier=torch.where(column_scale == 0, 0, 1 / column_scale.float()))
        compensation = equalization.compensation
        if compensation is not None and not layout.encoding.is_float:
            update_matrix = compensation.get_update_matrix(get_compensation_span(layout.encoding))
            basis = None if compensation.basis is None else compensation.basis.to(data.device)
            options = replace(options, basis=basis, update_matrix=update_matrix.to(data.device))
    if data.is_cpu and not layout.encoding.is_float:
        for first_row, chunk in iterate_row_chunks(matrix, release):
            write_rounded(options, chunk, data, first_row)
        return
    chunk_size = _get_max_chunk_size(data.device)
    if (
        options.update_matrix is None
    ):  # every candidate scale of every block is evaluated at once, which takes more memory
        chunk_size //= 16
    for first_row, chunk in iterate_row_chunks(matrix, release, chunk_size):
        write_rows(layout, data, first_row, round_rows(options, chunk.to(data.device)))


def _get_max_chunk_size(device: torch.device) -> int:
    """Return the number of elements to round at once on `device`.

    Error compensation launches dozens of kernels per span and chunk, so on CUDA the size follows the free memory.
    """
    if device.type != "cuda":
        return 2 * CHUNK_SIZE
    return min(max(torch.cuda.mem_get_info(device)[0] // 64, CHUNK_SIZE), 16 * CHUNK_SIZE)


def _quantize_to_encoding(
    weight: Tensor,
    encoding: Encoding,
    *,
    equalizations: Sequence[InputEqualization],
    inputs: str,
    search: bool,
    release: ReleaseCallback | None = None,
    device: torch.device | None = None,
) -> BlockedWeight:
    if encoding.scale_type not in (None, "int8") or encoding.zero_type not in (None, "fixed8"):
        raise ValueError(
            f"cannot quantize to scale_type={encoding.scale_type!r} and zero_type={encoding.zero_type!r}: "
            "only int8 scales and fixed8 zero points are supported"
        )
    layout = Layout(
        rows=weight.shape[-2],
        columns=weight.shape[-1],
        encoding=encoding,
        rotation=HADAMARD_SIZE if any(equalization.use_hadamard for equalization in equalizations) else 0,
        column_scale=bool(equalizations),
        inputs=inputs,
        experts=len(weight) if weight.ndim == 3 else 0,
    )
    device = device if device is not None and device.type in _GPU_DEVICE_TYPES else weight.device
    packed = BlockedWeight(layout=layout, data=torch.zeros(layout.shape, dtype=torch.uint8, device=device))
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for index, destination in enumerate(packed.get_matrices()):
            equalization = equalizations[index] if equalizations else None
            _quantize_matrix(destination, weight[index] if layout.experts else weight, equalization, search, release)
    return packed


def measure_quantization_error(
    sample: Tensor, encoding: Encoding, equalizations: Sequence[InputEqualization], search: bool
) -> float:
    """Quantize the small matrix `sample`, and return the squared error divided by its squared norm."""
    layout, data = _quantize_to_encoding(sample, encoding, equalizations=equalizations, inputs="float", search=search)
    unpacked = unpack_weight(layout, data)
    error = (
        apply_transposed_transform(layout, dequantize_in_stored_basis(layout, unpacked), unpacked.column_scale, None)
        - sample
    )
    max_magnitude = sample.abs().max().float()
    return ((error / max_magnitude).square().sum() / (sample / max_magnitude).square().sum()).item()


def quantize_provisionally(
    weight: Tensor,
    encoding: Encoding,
    inputs: str = "block",
    release: ReleaseCallback | None = None,
    device: torch.device | None = None,
) -> BlockedWeight:
    """Quantize `weight` [(experts,) rows, columns] with round-to-nearest, for use during calibration.

    The bit width follows `encoding`, with a minimum that keeps the model's activations representative.
    """
    bits = max(encoding.bits, 6 if weight.numel() < SMALL_WEIGHT_SIZE else 3)
    uniform_encoding = Encoding(bits=8 if bits > 6 else bits)
    return _quantize_to_encoding(
        weight, uniform_encoding, equalizations=(), inputs=inputs, search=False, release=release, device=device
    )


def quantize_weight(
    weight: Tensor,
    qtype: QType | Encoding | str = "sym_int4",
    *,
    balance: bool | Sequence[InputEqualization] = True,
    samples: Tensor | None = None,
    inputs: str | None = None,
    release: ReleaseCallback | None = None,
    device: torch.device | None = None,
) -> BlockedWeight:
    """Quantize a float `weight` [(experts,) rows, columns] on `device` if that is a GPU, or else on its own device.

    `balance` is False for round-to-nearest, or one `InputEqualization` per matrix. If it is True, the equalization
    is computed from `weight` and from the activations `samples` [..., columns], if any.
    `inputs` sets `Layout.inputs`. `release` is called on each chunk of rows after it has been read.
    """
    if weight.ndim not in (2, 3) or not weight.is_floating_point():
        raise ValueError(
            f"weight must be a float matrix or a 3D batch of them, not {weight.dtype} of shape {list(weight.shape)}"
        )
    matrices = [FloatMatrix(values=values, release=release) for values in (weight if weight.ndim == 3 else [weight])]
    quantize = plan_quantization(matrices, qtype, balance=balance, samples=samples, inputs=inputs)
    return quantize(weight, release=release, device=device)


def plan_quantization(
    matrices: Sequence[FloatMatrix],
    qtype: QType | Encoding | str,
    *,
    balance: bool | Sequence[InputEqualization],
    samples: Tensor | None = None,
    inputs: str | None = None,
) -> Callable[..., BlockedWeight]:
    """Select the encoding and the input transform of `matrices`. The options are those of `quantize_weight`.

    Return a function that quantizes the whole weight, or any chunk of its rows.
    """
    if isinstance(qtype, str):
        qtype = find_qtype(qtype)
    encoding = qtype if isinstance(qtype, Encoding) else qtype.encoding
    alternative = None if isinstance(qtype, Encoding) else qtype.alternative
    equalizations: Sequence[InputEqualization]
    if balance is False or encoding.bits == 16:
        equalizations = ()
    elif balance is True:
        column_count = matrices[0].values.shape[1]
        if samples is not None and (samples.shape[-1] != column_count or not samples.isfinite().all()):
            raise ValueError(
                f"samples must be finite and of shape [..., {column_count}]; their shape is {list(samples.shape)}"
            )
        hessian = None if samples is None else HessianEstimate.from_samples(samples)
        equalizations = [compute_equalization([matrix], hessian, COMPENSATION_RANK) for matrix in matrices]
    else:
        equalizations = balance
    # Without equalization, a block's largest weight often multiplies the largest input, and the search would clip it.
    search = bool(equalizations) or encoding.bits < 4
    if alternative is not None:
        sample = matrices[0].values[0:256]
        encoding = min(
            encoding,
            alternative,
            key=lambda candidate: measure_quantization_error(sample, candidate, equalizations[:1], search),
        )
    if not equalizations and (encoding.zero_type or (encoding.table and 0 not in encoding.table)):
        equalizations = mask_zero_columns(matrices)
    return partial(
        _quantize_to_encoding,
        encoding=encoding,
        equalizations=equalizations,
        inputs=inputs or ("float" if encoding.bits == 16 else "block"),
        search=search,
    )
