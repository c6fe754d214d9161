"""Runs a graph on the CPU: one native call for each chunk of a call's tokens."""

import threading
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ... import ir
from ..attention.arguments import KEY_BLOCK
from ..matmul.arguments import MAX_TOKENS_PER_CHUNK
from ..native import load_kernel
from ..parallel.launcher import create_launch_history, launch_kernel, reserve_workspace
from ..structs import LOADABLE_DTYPES, align_size
from .buffers import MAX_PRIVATE_ROWS
from .builder import ProgramBuilder, ProgramVariant, ScratchSize
from .call_state import CallState
from .instructions import add_node

_MAX_KEPT_WORKSPACE_BYTES = 1 << 27  # a larger workspace is freed after the call
_MAX_DENSE_FRACTION = 0.15  # of all weights. For more, and for many rows, torch's float matmul is faster
_MAX_DENSE_ROWS = 32
_FIRST_SEQUENCE, _FIRST_TOKEN, _HAS_INDEX_ERROR = map(
    CallState._fields.index, ("first_sequence", "first_token", "has_index_error")
)


class _Program:
    """One variant of a graph's instructions, for any number of rows."""

    def __init__(self, graph: ir.Graph, variant: ProgramVariant, call: ir.Call) -> None:
        builder = ProgramBuilder(graph, variant, call)
        self.image = builder.build_image(add_node)
        self.launch_histories = [create_launch_history() for _ in range(_MAX_DENSE_ROWS)]  # by the number of rows
        self.thread_state = threading.local()
        self.row_bytes = builder.buffers.shared[True].size
        self._sequence_bytes = builder.buffers.shared[False].size
        self._private_stride = builder.buffers.private.size + 64
        self._scratch_sizes = set(builder.scratch_sizes) or {(True, ScratchSize())}
        self._retained = builder.retained
        # Attention reads up to KEY_BLOCK rows past the keys and values.
        self._padding = 64 + max((4 * KEY_BLOCK * slot.head_dim for slot in builder.scratch_caches), default=0)

    def lay_out_workspace(self, sequence_count: int, token_count: int, thread_count: int) -> tuple[dict[Any, int], int]:
        """Return the symbols' values, with addresses relative to the workspace, and its size."""
        row_count = sequence_count * token_count
        chunk_rows = -(-row_count // -(-row_count // MAX_TOKENS_PER_CHUNK))
        scratch = thread_count * self._private_stride
        scratch_bytes = max(
            thread_count * size.per_thread
            + (chunk_rows if is_chunked else row_count) * (size.per_row + thread_count * size.per_thread_and_row)
            + size.constant
            for is_chunked, size in self._scratch_sizes
        )
        all_arena = scratch + align_size(scratch_bytes)
        last_arena = all_arena + row_count * self.row_bytes
        symbols = {
            "private": 0,
            "scratch": scratch,
            "all_arena": all_arena,
            "last_arena": last_arena,
            "private_stride": self._private_stride,
            "thread_count": thread_count,
            "sequence_count": sequence_count,
            "token_count": token_count,
            "row_count": row_count,
            "chunk_rows": chunk_rows,
            ("thread_count", "row_count"): thread_count * row_count,
            ("thread_count", "sequence_count"): thread_count * sequence_count,
        }
        return symbols, last_arena + sequence_count * self._sequence_bytes + self._padding


class PreparedLaunch:
    """A program whose image is relocated for one chunk. It keeps alive everything whose address the image contains."""

    def __init__(
        self, program: _Program, call: ir.Call, outputs: list[Tensor], sequences: range, tokens: range, is_reused: bool
    ) -> None:
        row_count = len(sequences) * len(tokens)
        self._history = program.launch_histories[row_count - 1].address if row_count <= _MAX_DENSE_ROWS else 0
        self.thread_count = torch.get_num_threads()
        symbols, size = program.lay_out_workspace(len(sequences), len(tokens), self.thread_count)
        memory = None
        if is_reused or size > _MAX_KEPT_WORKSPACE_BYTES:
            memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        workspace = reserve_workspace(size) if memory is None else memory.data_ptr()
        for name in ("private", "scratch", "all_arena", "last_arena"):
            symbols[name] += workspace
        words = None if is_reused else getattr(program.thread_state, "words", None)
        if words is None:
            words = program.image.words.copy()
        if not is_reused:
            program.thread_state.words = words
        self._words = words
        self._address = words.__array_interface__["data"][0]
        symbols["image"] = self._address
        symbols.update(_locate_rows("input", call.inputs, sequences.start * call.token_count + tokens.start))
        first_output = sequences.start if call.last_only else sequences.start * call.token_count + tokens.start
        symbols.update(_locate_rows("output", outputs, first_output))
        symbols.update({("state", index): state.data_ptr() for index, state in enumerate(call.states)})
        program.image.relocate(words, symbols)
        header = [
            *chain.from_iterable(call.caches),
            *chain.from_iterable(map(_describe_key_mask, call.key_masks)),
            *chain.from_iterable(map(_describe_score_term, call.score_terms)),
        ]
        words[len(CallState._fields) :][: len(header)] = header
        words[_FIRST_SEQUENCE] = sequences.start
        self._retained = (program, memory, call, outputs)
        self._kernel = load_kernel("program.interpreter:make_program_kernel")

    def launch(self, first_token: int) -> bool:
        """Return False if an index, such as a token id, was out of range."""
        self._words[_FIRST_TOKEN] = first_token
        self._words[_HAS_INDEX_ERROR] = 0
        launch_kernel(self._kernel, self._address, self.thread_count, self._history)
        return not self._words[_HAS_INDEX_ERROR]


def _locate_rows(kind: str, tensors: list[Tensor], first_row: int) -> Iterator[tuple[Hashable, int]]:
    for index, tensor in enumerate(tensors):
        yield (kind, index), tensor.data_ptr() + (first_row and first_row * tensor.shape[2] * tensor.itemsize)


def _describe_key_mask(mask: Tensor | None) -> tuple[int, int]:
    return (0, 0) if mask is None else (mask.data_ptr(), 8 * mask.shape[1])


def _describe_score_term(term: Tensor) -> tuple[int, ...]:
    strides = (stride * term.itemsize * (size > 1) for size, stride in zip(term.shape[:3], term.stride(), strict=False))
    return term.data_ptr(), LOADABLE_DTYPES[term.dtype], *strides


def _split_evenly(count: int, max_size: int) -> list[range]:
    size = -(-count // -(-count // max_size))
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


class CpuRunner:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._programs: dict[tuple[bool, ...], _Program] = {}
        self._is_chunkable = graph.is_chunkable
        dense_size = sum(node.weight.numel() for node in graph.nodes if isinstance(node, ir.DenseMatmul))
        packed_size = sum(
            len(rows) * weight.layout.columns
            for node in graph.nodes
            if isinstance(node, ir.Matmul)
            for weight, _, rows in node.projections
        )
        self._is_dense = dense_size > max(_MAX_DENSE_FRACTION * packed_size, 1 << 20)

    def find_obstacle(self, sequence_count: int, token_count: int) -> str | None:
        """Return why a call of this size should not run here, or None."""
        if self._is_dense and sequence_count * token_count > _MAX_DENSE_ROWS:
            return "torch multiplies many tokens by its float layers faster"
        return None

    def _get_program(self, call: ir.Call, sequence_count: int, token_count: int) -> _Program:
        last_only = call.last_only and token_count > 1
        has_few_rows = sequence_count * token_count <= MAX_PRIVATE_ROWS
        key = last_only, has_few_rows, has_few_rows or (last_only and sequence_count <= MAX_PRIVATE_ROWS)
        if key not in self._programs:
            self._programs[key] = _Program(self._graph, ProgramVariant(*key), call)
        return self._programs[key]

    def _allocate_outputs(self, call: ir.Call) -> list[Tensor]:
        shape = call.sequence_count, 1 if call.last_only else call.token_count
        return [torch.empty((*shape, value.width), dtype=value.dtype, device="cpu") for value in self._graph.outputs]

    def run(self, call: ir.Call) -> list[Tensor] | None:
        """Return the outputs, or None if an index was out of range. A long input runs in chunks."""
        sequence_count, token_count = call[:2]
        inputs = [
            tensor.contiguous() if len(tensor) == sequence_count else tensor.expand(sequence_count, -1, -1).contiguous()
            for tensor in call.inputs
        ]
        call = call._replace(inputs=inputs)
        outputs = self._allocate_outputs(call)
        max_rows = MAX_TOKENS_PER_CHUNK
        if sequence_count * token_count > _MAX_DENSE_ROWS:  # rows as wide as the vocabulary need smaller chunks
            row_bytes = self._get_program(call, sequence_count, token_count).row_bytes
            max_rows = min(max_rows, max(_MAX_DENSE_ROWS, _MAX_KEPT_WORKSPACE_BYTES // (2 * row_bytes + 1)))
        token_chunks = _split_evenly(token_count, max_rows if self._is_chunkable else token_count)
        for sequences in _split_evenly(sequence_count, max_rows // token_count or 1):
            for tokens in token_chunks:
                program = self._get_program(call, len(sequences), len(tokens))
                if not PreparedLaunch(program, call, outputs, sequences, tokens, is_reused=False).launch(tokens.start):
                    return None
        return outputs

    def prepare_steps(self, call: ir.Call) -> tuple[PreparedLaunch, list[Tensor]] | None:
        """Return a launch for one token of each sequence, and its outputs, which each launch overwrites.

        The caller rewrites the contiguous `call.inputs` between launches, and counts the tokens.
        """
        if call.sequence_count > MAX_TOKENS_PER_CHUNK:
            return None
        outputs = self._allocate_outputs(call)
        program = self._get_program(call, call.sequence_count, 1)
        return PreparedLaunch(program, call, outputs, range(call.sequence_count), range(1), is_reused=True), outputs
