"""Runs a traced graph with the arguments of a real call, and rebuilds the module's result."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.dispatch import create_runner
from hf_lowbit.kernels.ir import UnsupportedGraphError

from . import call_signature as signature
from .cache_binding import BoundCache, CacheBinding, create_empty_cache
from .derived_inputs import CallContext, DerivedInput
from .state_history import MAX_RECORDED_TOKENS, HistoryRecorder


class TokenOutput(NamedTuple):
    output_index: int
    trailing: tuple[int, ...]
    is_flat: bool  # sequences and tokens share one axis


class ArgumentOutput(NamedTuple):
    name: str


class ConstantOutput(NamedTuple):
    value: Any


class CacheOutput(NamedTuple):
    """The cache that the module creates."""


class ContainerOutput(NamedTuple):
    type: type
    keys: tuple[Any, ...]
    items: tuple[Any, ...]


def _build_output(description: Any, tensors: list[Tensor], arguments: dict[str, Any], cache: Any) -> Any:
    match description:
        case TokenOutput(index, trailing, is_flat):
            tensor = tensors[index]
            if is_flat or len(trailing) != 1:
                return tensor.view((-1, *trailing) if is_flat else (*tensor.shape[:2], *trailing))
            return tensor
        case ContainerOutput(container_type, keys, items):
            values = [_build_output(item, tensors, arguments, cache) for item in items]
            is_sequence = container_type in (tuple, list)
            return container_type(values) if is_sequence else container_type(**dict(zip(keys, values, strict=True)))
        case ArgumentOutput(name):
            return arguments[name]
        case ConstantOutput(value):
            return value
    return cache


class PreparedCall(NamedTuple):
    call: ir.Call  # without the derived inputs, which may update the cache
    context: CallContext
    bound: BoundCache


@dataclass(eq=False)
class CompiledCall:
    graph: ir.Graph
    descriptions: dict[str, Any]
    default_names: list[str]  # the arguments that the graph takes and the caller omits
    derived_inputs: list[DerivedInput]
    caches: CacheBinding
    cache_template: Any  # if the module creates a cache
    output: Any
    may_pack_sequences: bool
    external_storages: frozenset[int]
    reads_logits_to_keep: bool = False  # many modules only receive it among their keyword arguments

    @cached_property
    def runner(self) -> Any:
        return create_runner(self.graph)

    @cached_property
    def _history_recorder(self) -> HistoryRecorder:
        return HistoryRecorder(self.graph, self.caches.state_bindings)

    @cached_property
    def unread_inputs(self) -> set[int]:
        read_values = {operand.value for node in self.graph.nodes for operand in node.list_operands()}
        return {index for index, value in enumerate(self.graph.inputs) if value not in read_values}

    @cached_property
    def _attention_nodes(self) -> list[ir.Attention]:
        """One for each way in which masks are used."""
        nodes = [node for node in self.graph.nodes if isinstance(node, ir.Attention)]
        return list({(node.key_mask, node.append is None, node.score_terms and node): node for node in nodes}.values())

    @cached_property
    def attention_windows(self) -> set[tuple[int | None, int]]:
        """The cache index and the window of each attention node."""
        return {(node.slot.cache_index, node.window) for node in self.graph.nodes if isinstance(node, ir.Attention)}

    def run(self, arguments: dict[str, Any], sequence_count: int, token_count: int, last_only: bool) -> Any:
        """Return the module's result. Before it raises UnsupportedGraphError, no token has been added to the cache."""
        if (obstacle := self.runner.find_obstacle(sequence_count, token_count)) is not None:
            raise UnsupportedGraphError(obstacle)
        call, context, bound = self.prepare_call(arguments, sequence_count, token_count, last_only)
        for derived in self.derived_inputs:
            call.inputs.extend(derived.compute_inputs(context))
        tensors = self._history_recorder.run(call, bound) if bound.records_past else self.runner.run(call)
        if tensors is None:
            raise UnsupportedGraphError("an index is out of range")
        self.caches.advance_layers(bound, token_count)
        return _build_output(self.output, tensors, arguments, context.cache)

    def prepare_call(
        self, arguments: dict[str, Any], sequence_count: int, token_count: int, last_only: bool, spare_count: int = 0
    ) -> PreparedCall:
        """The cache gets capacity for `spare_count` tokens after those of the call."""
        device = self.graph.device
        leaves = [
            (name, *leaf)
            for name, description in self.descriptions.items()
            for leaf in signature.list_leaves(description, arguments.get(name))
        ]
        cache = next((value for _, description, value in leaves if type(description) is signature.CacheInput), None)
        if self.cache_template is not None:
            cache = create_empty_cache(self.cache_template)
        bound = self.caches.bind_layers(cache, sequence_count, device)
        positions = arguments.get("position_ids")
        inputs: list[Tensor] = []
        key_masks: list[Tensor | None] = []
        score_terms: list[Tensor] = []
        for name, description, value in leaves:
            if type(description) is signature.TokenInput:
                if value is None:
                    value = torch.arange(bound.past_length, bound.past_length + token_count, device=device)[None]
                    positions = value
                elif name.endswith("mask") and len(inputs) in self.unread_inputs:  # it is for other layers
                    value = value.new_empty(*description.leading, 1, token_count, *description.trailing)
                inputs.append(_flatten_features(name, value, len(description.leading), sequence_count, token_count))
            elif type(description) is signature.PaddingMask:
                key_masks.append(None if value is None else _convert_padding_mask(value, sequence_count))
            elif type(description) is signature.ScoreTermInput:
                score_terms.append(value if value.stride(3) == 1 else value.contiguous())
        is_unmasked = arguments.get("attention_mask") is None and arguments.get("position_ids") is not None
        has_cache = bool(bound.kv_layers or bound.state_layers)
        may_be_packed = self.cache_template is not None or (self.may_pack_sequences and not has_cache)
        if may_be_packed and is_unmasked and token_count > 1:
            self._check_unpacked(arguments["position_ids"])
        if bound.records_past and token_count > MAX_RECORDED_TOKENS:
            raise UnsupportedGraphError(f"its cache records past states for over {MAX_RECORDED_TOKENS} tokens")
        descriptors = self.caches.reserve_tokens(bound, token_count + spare_count, key_masks)
        context = CallContext(
            input_ids=arguments.get("input_ids"),
            position_ids=positions,
            key_masks=key_masks,
            cache=cache,
            token_count=token_count,
            past_length=bound.past_length,
            device=device,
        )
        score_terms += [term for derived in self.derived_inputs for term in derived.compute_score_terms(context)]
        self._check_masks(key_masks, score_terms, descriptors, sequence_count, token_count)
        call = ir.Call(
            sequence_count=sequence_count,
            token_count=token_count,
            inputs=inputs,
            caches=descriptors,
            states=self.caches.prepare_states(bound, sequence_count, device),
            key_masks=key_masks,
            score_terms=score_terms,
            last_only=last_only,
        )
        return PreparedCall(call=call, context=context, bound=bound)

    @staticmethod
    def _check_unpacked(positions: Tensor) -> None:
        if bool((positions.diff() != 1).any()):
            raise UnsupportedGraphError("its position_ids pack several sequences into one row")

    def _check_masks(
        self,
        key_masks: list[Tensor | None],
        score_terms: list[Tensor],
        descriptors: list[ir.KvCacheDescriptor],
        sequence_count: int,
        token_count: int,
    ) -> None:
        for node in self._attention_nodes:
            index = node.slot.cache_index
            start, stop, dropped = (0, 0, 0) if index is None else descriptors[index][3:]
            stop += 0 if node.append is None else token_count
            mask = None if node.key_mask is None else key_masks[node.key_mask]
            if mask is not None and mask.shape != (sequence_count, stop + dropped):
                raise UnsupportedGraphError(
                    f"its attention mask has shape {list(mask.shape)} for {stop + dropped} keys"
                )
            for term in (score_terms[term_index] for term_index in node.score_terms):
                is_broadcastable = len(term) in (1, sequence_count) and term.shape[2] in (1, token_count)
                if not is_broadcastable or term.shape[3] != stop - start:
                    raise UnsupportedGraphError(
                        f"its attention mask has shape {list(term.shape)} for {stop - start} keys"
                    )


def _flatten_features(name: str, tensor: Tensor, leading_count: int, sequence_count: int, token_count: int) -> Tensor:
    if leading_count:
        tensor = tensor.movedim(0, 2)
    if tensor.shape[1] != token_count or len(tensor) not in (1, sequence_count):
        raise UnsupportedGraphError(f"{name} has shape {list(tensor.shape)} for {token_count} tokens")
    tensor = tensor if tensor.ndim == 3 else tensor.reshape(len(tensor), token_count, -1)
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


def _convert_padding_mask(mask: Tensor, sequence_count: int) -> Tensor:
    if mask.ndim == 4:
        mask = mask[:, 0, 0].expand(sequence_count if len(mask) == 1 else -1, -1)
    return (mask if mask.dtype == torch.int64 else mask.bool().long()).contiguous()
