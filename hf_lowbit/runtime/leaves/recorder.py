"""The state that the leaves of one trace share."""

from dataclasses import dataclass, field

from torch import Tensor

from hf_lowbit.kernels import ir

from ..cache_binding import CacheBinding, KvBinding
from ..graph_builder import Codes
from ..tracer import Tracer


@dataclass
class LeafRecorder:
    tracer: Tracer
    caches: CacheBinding
    position_ids: Tensor | None = None  # the probe's argument
    score_term_count: int = 0
    cross_slots: dict[ir.KvSlot, KvBinding] = field(default_factory=dict)  # bound when they are first read
    latent_layers: set[int | None] = field(default_factory=set)  # the cache layers of multi-head latent attention
    latent_slots: set[ir.KvSlot] = field(default_factory=set)
    builds_mask: bool = False

    def select_rows(self, tensor: Tensor) -> ir.Operand:
        """Return the contiguous features of `tensor` [sequences, tokens, ...]."""
        self.tracer.builder.dtype = tensor.dtype
        return self.tracer.builder.select_token_rows(self.tracer.get_codes(tensor))

    def set_output(self, tensor: Tensor, node: ir.Node) -> Codes:
        node.outputs[0].dtype = tensor.dtype
        codes = self.tracer.builder.place_token_rows(node.outputs[0]).reshape(tensor.shape)
        self.tracer.set_codes(tensor, codes)
        return codes
