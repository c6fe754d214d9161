"""Keeps memory-mapped lookup tables out of Transformers' and Accelerate's loading, which would copy them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter
from transformers.integrations.accelerate import get_device

from hf_lowbit.conversion.embedding_offload import install_table
from hf_lowbit.formats import BlockedWeight, Encoding, Layout
from hf_lowbit.layers import LowBitEmbedding, make_empty_weight

from .key_mapping import ParameterSource

_PLACEHOLDER_LAYOUT = Layout(rows=1, columns=1, encoding=Encoding(bits=1))


@dataclass
class _DeferredTable:
    layer: LowBitEmbedding
    padding_index: int | None
    load_weight: Callable[[], BlockedWeight]


class DeferredTables(WeightConverter):
    """Claims the checkpoint keys of tables, and returns a placeholder of one row for each.

    Only the placeholder is counted in a device map, moved and offloaded. Its device becomes the table's output device.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__("hf_lowbit_tables", "hf_lowbit_tables", operations=[None])
        self.model = model
        self.device_map: dict[str, Any] | None = None
        self.tables: dict[str, _DeferredTable] = {}
        self.routes: dict[str, str] = {}

    def defer_table(self, layer: Any, source: ParameterSource, load_weight: Callable[[], BlockedWeight]) -> None:
        """Give the empty `layer` a placeholder until `install_tables` calls `load_weight`."""
        self.tables[source.name] = _DeferredTable(layer=layer, padding_index=layer.padding_idx, load_weight=load_weight)
        self.routes |= dict.fromkeys(source.renamed_keys, source.name)
        layer.padding_idx = None  # an initializer would index the placeholder with it
        layer.set_packed_weight("weight", make_empty_weight(_PLACEHOLDER_LAYOUT))

    def install_tables(self) -> None:
        """Replace the placeholders. Afterwards no key is claimed, such as that of an adapter that is loaded later."""
        tables = list(self.tables.values())
        self.tables = {}
        self.routes = {}
        for table in tables:
            device = table.layer.get_storage().device
            if (hook := table.layer.get_offload_hook()) is not None:
                device = torch.device(hook.execution_device)
                remove_hook_from_module(table.layer)
            table.layer.padding_idx = table.padding_index
            install_table(self.model, table.layer, table.load_weight(), device)

    # The `WeightConverter` interface.

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.routes[source_key], self.source_patterns[0]) if source_key in self.routes else (source_key, None)

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Callable[[], Tensor]) -> None:
        """The tensor is not used."""

    def convert(self, layer_name: str, **kwargs: Any) -> dict[str, Tensor]:
        device = get_device(self.device_map, layer_name, valid_torch_device=True)
        return {layer_name: torch.zeros(_PLACEHOLDER_LAYOUT.shape, dtype=torch.uint8, device=device)}

    def __deepcopy__(self, memo: Any) -> "DeferredTables":
        return self
