"""Saves a head that shares its packed bytes with an embedding, but that the config does not tie to it."""

from typing import Any

from hf_lowbit.formats.descriptor import append_descriptor
from hf_lowbit.layers.tied_weights import find_weight_owners


def clone_untied_head(model: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Transformers saves shared bytes once, even if the config has stopped tying them, as after an adapter's merge."""
    tied_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    head = model.get_output_embeddings()
    for owners in find_weight_owners(model):
        for key, (layer, name) in owners.items():
            is_declared = key in tied_keys or key in tied_keys.values()
            if layer is head and len(owners) > 1 and not is_declared and key in state_dict:
                buffer = state_dict[key]
                state_dict[key] = (
                    append_descriptor(layer.load_packed_weight(name)) if buffer.is_meta else buffer.clone()
                )
    return state_dict
