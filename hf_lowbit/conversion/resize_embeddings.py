"""`resize_token_embeddings` for a quantized embedding and head."""

from typing import Any

from torch import nn
from torch.nn import functional as F

from hf_lowbit.layers.class_swap import Mixin, copy_module_as, replace_module_in_place
from hf_lowbit.layers.low_rank_linear import get_update_rank
from hf_lowbit.layers.tied_weights import find_weight_owners
from hf_lowbit.quantization.row_update import resize_rows

from .convert import dequantize_layers
from .lookup_tables import find_embedding_modules, find_lookup_tables
from .placement import assign_packed_weight


def resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> nn.Module:
    """Run Transformers' method on dequantized layers, and quantize only the new rows."""
    head = model.get_output_embeddings()
    # Transformers resizes no lookup table but these, and another one may not fit in memory as floats.
    fixed_tables = set(find_lookup_tables(model).values()).difference(
        find_embedding_modules(model, "get_input_embeddings"),
        find_embedding_modules(model, "get_per_layer_input_embeddings"),
    )
    groups = [
        {name.rpartition(".")[0]: layer for name, (layer, _) in owners.items()}
        for owners in find_weight_owners(model)
        if any(
            layer is head or (isinstance(layer, nn.Embedding) and layer not in fixed_tables)
            for layer, _ in owners.values()
        )
    ]
    layers = [layer for group in groups for layer in group.values()]
    quantized_copies = {layer: copy_module_as(layer, type(layer)) for layer in layers}
    dequantize_layers(model, layers)
    try:
        super(Mixin, model).resize_token_embeddings(*args, **kwargs)
    finally:
        for group in groups:
            modules = {model.get_submodule(name): quantized_copies[layer] for name, layer in group.items()}
            module, layer = next(iter(modules.items()))
            weight = resize_rows(layer.get_packed_weight(), module.weight.detach())
            for module, layer in modules.items():
                for name in ("bias", "padding_idx"):
                    if hasattr(layer, name):
                        setattr(layer, name, getattr(module, name))
                if get_update_rank(layer):
                    layer.update_up = F.pad(layer.update_up, (0, 0, 0, weight.layout.rows - len(layer.update_up)))
                replace_module_in_place(module, layer)
            assign_packed_weight([(module, "weight") for module in modules], weight)
    return model.get_input_embeddings()
