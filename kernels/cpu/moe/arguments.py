"""The argument structs of the MoE kernels."""

from typing import NamedTuple


class ExpertSortArguments(NamedTuple):
    """Sorts tokens by expert. `template_count` `MatmulArguments` follow it, which are copied for each active expert."""

    expert_ids: int  # int64 [token_count]
    token_count: int
    expert_count: int
    template_count: int
    group: int  # address of the `MatmulGroupArguments` whose `matmuls` and `matmul_count` are written
    token_indices: int  # int64 [token_count + expert_count + 1]: the sorted indices, then a counter for each expert
