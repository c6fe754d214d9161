"""Map the entries of an importance matrix from llama.cpp's tensor names and column order to a model's."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_lowbit.model_introspection import get_config_value

from .data_files import resolve_file
from .imatrix import import_gguf, read_entries
from .target import QuantizationTarget
from .target_shapes import get_layout

# Members of gguf.MODEL_TENSOR that have the same input. llama.cpp's converter may fuse or split their weights.
_SHARED_INPUT_TYPES = (
    ("ATTN_QKV", "ATTN_Q", "ATTN_K", "ATTN_V"),
    ("FFN_UP", "FFN_GATE"),
    ("FFN_GATE_UP_EXP", "FFN_UP_EXP", "FFN_GATE_EXP"),
    ("FFN_UP_SHEXP", "FFN_GATE_SHEXP"),
)
# Modules that gguf's name map omits, because Transformers renames them or the converter has code for them.
_EXTRA_TYPES = {
    r"(\w+\.)?experts\.(gate_up_proj|up_proj|gate_proj|mlp\.[wv]1)": ("FFN_UP_EXP",),
    r"(\w+\.)?experts\.(down_proj|mlp\.w2)": ("FFN_DOWN_EXP",),
    r"(block_sparse_moe|mlp)\.(router|gate)": ("FFN_GATE_INP",),
    r"shared_mlp\.input_linear": ("FFN_UP_SHEXP", "FFN_UP"),
    r"shared_mlp\.output_linear": ("FFN_DOWN_SHEXP", "FFN_DOWN"),
    r"linear_attn\.in_proj_qkvz": ("ATTN_QKV", "ATTN_GATE"),
    r"self_attn\.forget_gate\.f_a_proj": ("SSM_F_A",),
    r"self_attn\.forget_gate\.f_b_proj": ("SSM_F_B",),
    r"self_attn\.W_pack|attention\.wqkv": ("ATTN_QKV",),
}
_MODULE_NAME = re.compile(r"(?:model\.|transformer\.|backbone\.)?(?P<stack>[^\d]+)\.(?P<block>\d+)\.(?P<module>.+)")


@dataclass(frozen=True)
class ImportanceMatrix:
    importance: dict[str, Tensor]  # [(experts,) columns] for each weight name that has an entry
    unmatched_entries: list[str]  # names of entries that match no layer, quantized or not


class _EntryFinder:
    """Finds a module's entries with the name map of the gguf package.

    The map is the same for all architectures, and the converter filters it by the architecture's tensor types. The
    file's entry names are the same filter, so an architecture that gguf does not list needs no special case.
    """

    def __init__(self, entry_names: Collection[str]) -> None:
        gguf = import_gguf()
        self._entry_names = entry_names
        self._templates = {tensor_type.name: template for tensor_type, template in gguf.TENSOR_NAMES.items()}
        self._types: dict[tuple[str, str], list[str]] = defaultdict(list)
        for tensor_type, keys in gguf.TensorNameMap.block_mappings_cfg.items():
            for key in keys:
                match = _MODULE_NAME.fullmatch(key.format(bid=0))
                if match and self._templates.get(tensor_type.name, "").startswith("blk."):
                    self._types[match["stack"], match["module"]].append(tensor_type.name)
        self._stacks = {stack for stack, _ in self._types}

    def find_entries(self, weight_name: str) -> list[str]:
        """Return the entries that measure the input of `weight_name`, with the weight's own entry first."""
        match = _MODULE_NAME.fullmatch(weight_name.removesuffix(".weight").replace("language_model.", ""))
        if not match or match["stack"] not in self._stacks:  # for example, a layer of a vision tower
            return []
        for tensor_types in self._iterate_candidates(match["stack"], match["module"]):
            templates = [self._templates[name] for name in tensor_types if name in self._templates]
            names = [f"{template.format(bid=match['block'])}.weight" for template in templates]
            if names := [name for name in names if name in self._entry_names]:
                return names
        return []

    def _iterate_candidates(self, stack: str, module: str) -> Iterator[list[str]]:
        """Yield lists of tensor types with one input, in order of precedence."""
        candidates = [[name] for name in self._types.get((stack, module), [])]
        candidates += [list(names) for pattern, names in _EXTRA_TYPES.items() if re.fullmatch(pattern, module)]
        for names in candidates:
            yield names + [name for group in _SHARED_INPUT_TYPES if set(group) & set(names) for name in group]


def _restore_column_order(model: nn.Module, entry_name: str, values: Tensor) -> Tensor:
    """Invert the converter's permutation of attention heads, from tiled order to grouped by key head."""
    model_type = getattr(
        get_config_value(model, "text_config"), "model_type", get_config_value(model, "model_type", "")
    )
    if model_type.startswith("qwen3_5") and entry_name.endswith(".ssm_out.weight"):
        key_head_count = get_config_value(model, "linear_num_key_heads")
        head_dim = get_config_value(model, "linear_value_head_dim")
    elif model_type == "plamo" and entry_name.endswith(".attn_output.weight"):
        key_head_count = get_config_value(model, "num_attention_heads") // 5  # the converter fixes the group size
        head_dim = len(values) // get_config_value(model, "num_attention_heads")
    else:
        return values
    return values.view(-1, key_head_count, head_dim).transpose(0, 1).flatten()


def _count_blocks(entry_names: Collection[str]) -> int:
    return max((int(match[1]) + 1 for name in entry_names if (match := re.match(r"blk\.(\d{1,4})\.", name))), default=0)


def load_importance_matrix(
    path: str | os.PathLike[str], model: nn.Module, targets: Sequence[QuantizationTarget]
) -> ImportanceMatrix:
    """Read the entries for `targets`. Raise ValueError if the file does not match the shape of `model`."""
    entries = read_entries(resolve_file(path))
    mismatch = f"{path} is an importance matrix for another model"
    block_count = _count_blocks(entries)
    layer_count = get_config_value(model, "num_hidden_layers", block_count)
    # llama.cpp appends the multi-token prediction layers, which Transformers does not load.
    mtp_layer_count = get_config_value(
        model, "num_nextn_predict_layers", get_config_value(model, "mtp_num_hidden_layers", 0)
    )
    if not layer_count <= block_count <= layer_count + mtp_layer_count:
        raise ValueError(f"{mismatch}: it has {block_count} layers, and this one has {layer_count}")

    finder = _EntryFinder(entries)
    importance = {}
    matched_entries = set()
    for target in targets:
        names = ["output.weight"] if target.role == "head" else finder.find_entries(target.name)
        if not names or names[0] not in entries:
            continue
        values = torch.tensor(entries[names[0]], dtype=torch.float32, device="cpu")
        layout = get_layout(target)
        shape = (layout.experts, layout.columns) if layout.experts else (layout.columns,)
        if values.numel() != math.prod(shape):
            raise ValueError(
                f"{mismatch}: {names[0]} has {values.numel()} values, and {target.name} has {math.prod(shape)} inputs"
            )
        importance[target.name] = _restore_column_order(model, names[0], values.view(shape))
        matched_entries.update(names)
    if not importance:
        raise ValueError(f"{mismatch}: none of its entries matches a quantized layer")

    for name, _ in model.named_parameters(remove_duplicate=False):  # routers and other layers that stay float
        matched_entries.update(["output.weight"] if name.endswith("lm_head.weight") else finder.find_entries(name))
    return ImportanceMatrix(importance=importance, unmatched_entries=sorted(entries.keys() - matched_entries))
