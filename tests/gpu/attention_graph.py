"""A graph with one attention layer, as the trace of Qwen3 has it."""

from hf_lowbit.kernels import ir


def add_attention_layer(case, head_count, kv_head_count, head_dim, positions, **options):
    """Make the layer's result the output of the `GraphCase`. `positions` are those of its `KvCache`."""
    slot = case.add_slot(kv_head_count, head_dim, **positions)
    tables = [case.add_rows(head_dim // 2) for _ in range(2)]
    queries, keys = (case.add_rotated_heads(count, head_dim, *tables) for count in (head_count, kv_head_count))
    append = case.add_node(ir.CacheAppend, 1, keys=keys, values=case.add_rows(keys.width), slot=slot)
    options = {"scaling": 0.5 / head_dim**0.5, "is_causal": True} | options
    case.set_outputs(case.add_node(ir.Attention, queries.width, queries=queries, slot=slot, append=append, **options))
