"""Quantizes a lookup table into a memory-mapped temporary file."""

from hf_lowbit.calibration.model_quantizer import select_embedding_qtype
from hf_lowbit.calibration.progress import show_progress
from hf_lowbit.config import LowBitConfig
from hf_lowbit.formats import BlockedWeight
from hf_lowbit.layers import QuantizedLayer
from hf_lowbit.mapped_files import map_temporary_file, open_temporary_file
from hf_lowbit.quantization.row_shards import RowShards
from hf_lowbit.quantization.streaming import quantize_to_file

from .embedding_offload import get_mapping_directory
from .plan import PlannedWeight


def quantize_table(weight: PlannedWeight, shards: RowShards, config: LowBitConfig) -> BlockedWeight:
    """Return the final form of `weight`, with its descriptor, and label its layer. A lookup needs no calibration."""
    qtype = weight.qtype
    is_cast = qtype.encoding.bits == 16
    if not weight.has_fixed_qtype and not is_cast:
        qtype = select_embedding_qtype(config.bits or qtype.encoding.bits)
    directory = get_mapping_directory()
    try:
        with open_temporary_file(directory) as file, show_progress("Quantizing a lookup table") as progress:
            layout = quantize_to_file(
                shards, qtype, file, balance=config.balance, report_progress=progress.add_stage(1)
            )
            buffer = map_temporary_file(file).view(-1, layout.shape[-1])
    except ValueError as error:
        raise ValueError(f"Cannot quantize {weight.name}: {error}") from error
    except OSError as error:
        error.add_note(f"Cannot write the quantized {weight.name} to {directory}. HF_ASSETS_CACHE sets the directory.")
        raise
    note = "cast" if is_cast else "balanced from the weights" if config.balance else "plain rounding"
    layer: QuantizedLayer = weight.owners[weight.name][0].module
    layer.labels = {"weight": (qtype.name, note)}
    return BlockedWeight(layout=layout, data=buffer)
