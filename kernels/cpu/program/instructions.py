"""The instruction of each node of the IR that is not row-wise."""

from functools import singledispatch
from typing import Any

from torch import Tensor

from ... import ir
from ..attention.arguments import UNLIMITED, AttentionArguments, CacheAppendArguments, get_attention_thread_bytes
from ..matmul.arguments import (
    ADD,
    GATE_GELU,
    GATE_SILU,
    PADDING_TOKENS,
    STORE,
    DequantizeArguments,
    MatmulArguments,
    MatmulGroupArguments,
)
from ..matmul.dense_arguments import DenseArguments
from ..matmul.plan import MatmulPlan, get_plan, get_thread_bytes
from ..native import load_kernel
from ..recurrent import arguments as recurrent
from ..structs import DTYPES, FP32, align_size, get_struct_format
from .buffers import CHUNK_ROWS, PRIVATE_STRIDE, ROW_COUNT, SCRATCH, THREAD_COUNT, TOKEN_COUNT, Rows
from .builder import ProgramBuilder, ScratchSize
from .image import make_symbol
from .packed_arguments import ExpertMatmulInstruction, LookupInstruction, MatmulInstruction
from .row_operations import add_norm_arguments

_GATE_EPILOGUES = {"silu": GATE_SILU, "gelu_tanh": GATE_GELU}
_MATMUL_BYTES = get_struct_format(MatmulArguments).size
_NEXT_MATMUL_FIELD = MatmulGroupArguments._fields.index("next_matmul")


def add_node(builder: ProgramBuilder, node: ir.Node) -> None:
    _add_instruction(node, builder)


@singledispatch
def _add_instruction(node: ir.Node, builder: ProgramBuilder) -> None:
    raise ir.UnsupportedGraphError(f"there is no CPU kernel for {type(node).__name__}")


def _locate_tensor(name: str, tensor: Tensor | None) -> dict[str, int]:
    address = 0 if tensor is None else tensor.data_ptr()
    return {name: address, f"{name}_dtype": FP32 if tensor is None else DTYPES[tensor.dtype]}


def _locate_operands(builder: ProgramBuilder, **operands: ir.Operand) -> dict[str, Any]:
    located = {name: builder.locate_operand(operand) for name, operand in operands.items()}
    addresses = {name: rows.address for name, rows in located.items()}
    return addresses | {f"{name}_stride": rows.stride for name, rows in located.items()}


def _allocate_output(builder: ProgramBuilder, node: ir.Node) -> dict[str, Any]:
    rows = builder.allocate_output(node.outputs[0])
    return {"out": rows.address, "out_stride": rows.stride}


def _get_matmul_plan(projection: ir.Projection) -> MatmulPlan:
    layout = projection.weight.layout
    return get_plan(layout) if len(projection.rows) == layout.rows else MatmulPlan(layout, projection.rows)


def _allocate_matmul_output(builder: ProgramBuilder, value: ir.Value) -> tuple[Rows, int, int]:
    """Return the rows, their dtype and the epilogue."""
    if value in builder.direct_outputs:
        rows = Rows(address=builder.direct_outputs[value], stride=value.width * value.dtype.itemsize)
        return rows, DTYPES[value.dtype], STORE
    return builder.allocate_output(value), FP32, STORE


@_add_instruction.register
def _add_matmul(node: ir.Matmul, builder: ProgramBuilder) -> None:
    x = builder.locate_operand(node.input)
    values = list(node.outputs)
    accumulator = None if node.residual is None else builder.take_over_rows(node, node.residual, values[0])
    if accumulator is not None:
        outputs = [(accumulator, FP32, ADD)]
    else:
        if node.residual is not None:
            values = [ir.Value(width=values[0].width, dtype=values[0].dtype)]
        outputs = [_allocate_matmul_output(builder, value) for value in values]
    if node.gate is not None:
        outputs.append((outputs[0][0], FP32, _GATE_EPILOGUES[node.gate]))
    top_k = 1 if node.expert_indices is None else node.expert_indices.width
    plans = [_get_matmul_plan(projection) for projection in node.projections]
    builder.retained += plans
    templates = [
        MatmulArguments(
            descriptor=plan.address,
            weight=weight.data.data_ptr(),
            token_count=0,
            out=out.address,
            out_stride=out.stride if top_k == 1 else 4 * len(rows),
            out_dtype=dtype,
            epilogue=epilogue,
            expert_bytes=weight.layout.expert_bytes,
            **_locate_tensor("bias", None if bias is None else bias[rows.start :]),
        )
        for (weight, bias, rows), plan, (out, dtype, epilogue) in zip(node.projections, plans, outputs, strict=True)
    ]
    matmuls = builder.image.add_structs(*templates)
    thread_bytes = get_thread_bytes(plans)
    activation_bytes = sum(plan.activation_bytes for plan in plans)
    layout = node.projections[0].weight.layout
    # Each thread's sort by expert comes first in the scratch memory: see `ExpertMatmulInstruction`.
    sort_bytes = align_size(8 * (layout.experts + 1) + layout.experts * len(plans) * _MATMUL_BYTES)
    sort_row_bytes = align_size(16 * top_k)
    size = ScratchSize(
        per_thread=thread_bytes + sort_bytes,
        per_row=top_k * activation_bytes,
        per_thread_and_row=sort_row_bytes,
        constant=PADDING_TOKENS * activation_bytes,
    )
    builder.scratch_sizes.append((node.expert_indices is None, size))
    group = MatmulGroupArguments(
        x=x.address,
        x_stride=4 * layout.columns if node.has_input_per_expert else x.stride,
        x_dtype=FP32,
        matmul_count=len(plans),
        scratch=SCRATCH,
        thread_bytes=thread_bytes,
        thread_count=THREAD_COUNT,
        matmuls=matmuls,
        fanout=1 if node.has_input_per_expert else top_k,
        norm=0 if node.norm is None else add_norm_arguments(builder.image, node.norm),
    )
    if builder.previous_group_site is not None and node.expert_indices is None:
        builder.image.words[builder.previous_group_site] = matmuls
    builder.previous_group_site = len(builder.image.words) + _NEXT_MATMUL_FIELD
    kernel = load_kernel("matmul.kernel:make_matmul_kernel")
    if node.expert_indices is None:
        instruction = MatmulInstruction(
            matmul_kernel=kernel,
            group=builder.image.add_structs(group),
            row_count=builder.row_count,
            chunk_rows=CHUNK_ROWS,
        )
        builder.add_instruction(load_kernel("program.packed_kernels:make_matmul_instruction"), instruction)
    else:
        rows_symbol = "row_count" if builder.has_all_tokens else "sequence_count"
        sort_total = THREAD_COUNT * sort_bytes + make_symbol(("thread_count", rows_symbol)) * sort_row_bytes
        expert_instruction = ExpertMatmulInstruction(
            matmul_kernel=kernel,
            group=builder.image.add_structs(group._replace(scratch=SCRATCH + sort_total)),
            row_count=builder.row_count,
            top_k=top_k,
            expert_count=layout.experts,
            scratch=SCRATCH,
            thread_bytes=builder.row_count * sort_row_bytes + sort_bytes,
            **_locate_operands(builder, expert_indices=node.expert_indices),
        )
        builder.add_instruction(load_kernel("program.packed_kernels:make_expert_instruction"), expert_instruction)
    if node.residual is not None and accumulator is None:
        operands = (values[0].select_all(), node.residual)
        builder.add_dependent_node(ir.Elementwise(outputs=node.outputs, function="add", operands=operands))


@_add_instruction.register
def _add_dense_matmul(node: ir.DenseMatmul, builder: ProgramBuilder) -> None:
    arguments = DenseArguments(
        token_count=builder.row_count,
        weight=node.weight.data_ptr(),
        row_count=node.weight.shape[0],
        column_count=node.weight.shape[1],
        **_locate_operands(builder, x=node.input),
        **_allocate_output(builder, node),
    )
    builder.add_instruction(load_kernel("matmul.dense:make_dense_kernel", DTYPES[node.weight.dtype]), arguments)


@_add_instruction.register
def _add_lookup(node: ir.Lookup, builder: ProgramBuilder) -> None:
    layout, data = node.table
    plan = get_plan(layout)
    out = builder.allocate_output(node.outputs[0])
    template = DequantizeArguments(
        kernel=plan.dequantize_kernel,
        descriptor=plan.address,
        weight=data.data_ptr(),
        ids=0,
        first_row=0,
        row_count=1,
        out=out.address,
        out_dtype=FP32,
        scratch=builder.allocate_thread_scratch(plan.dequantize_thread_bytes),
        thread_bytes=0,
    )
    arguments = LookupInstruction(
        dequantize_kernel=load_kernel("matmul.dequantize:make_dequantize_kernel"),
        template=builder.image.add_structs(template),
        row_count=builder.row_count,
        index_count=node.indices.width,
        table_rows=layout.rows,
        out_stride=out.stride,
        row_bytes=4 * layout.columns,
        **_locate_operands(builder, indices=node.indices),
    )
    builder.add_instruction(load_kernel("program.packed_kernels:make_lookup_instruction"), arguments)


def _locate_cache(builder: ProgramBuilder, slot: ir.KvSlot) -> dict[str, Any]:
    address = builder.scratch_caches[slot] if slot.cache_index is None else builder.caches[slot.cache_index]
    return {"cache": address, "is_scratch": slot.cache_index is None, "kv_head_count": slot.head_count}


@_add_instruction.register
def _add_cache_append(node: ir.CacheAppend, builder: ProgramBuilder) -> None:
    slot = node.slot
    row_bytes = 0 if slot.cache_index is not None else slot.head_count * slot.head_dim * slot.dtype.itemsize
    rows = builder.allocate_output(node.outputs[0], row_bytes=2 * row_bytes)
    if slot.cache_index is None:
        descriptor = ir.KvCacheDescriptor(
            keys=rows.address,
            values=rows.address + ROW_COUNT * row_bytes,
            capacity=TOKEN_COUNT,
            start=0,
            stop=0,
            dropped=0,
        )
        builder.scratch_caches[slot] = builder.image.add_structs(descriptor)
    arguments = CacheAppendArguments(
        **_locate_cache(builder, slot), **_locate_operands(builder, keys=node.keys, values=node.values)
    )
    kernel = load_kernel("attention.append:make_append_kernel", slot.head_dim, DTYPES[slot.dtype])
    builder.add_instruction(kernel, arguments)


@_add_instruction.register
def _add_attention(node: ir.Attention, builder: ProgramBuilder) -> None:
    slot = node.slot
    head_count = node.queries.width // slot.head_dim
    first_term, second_term, *_ = [*(builder.score_terms[index] for index in node.score_terms), 0, 0]
    arguments = AttentionArguments(
        has_new_keys=node.append is not None,
        query_count=TOKEN_COUNT if builder.has_all_tokens else 1,
        head_count=head_count,
        window=node.window or UNLIMITED,
        lookahead=0 if node.is_causal else (node.window or UNLIMITED) - 1,
        scaling=node.scaling,
        softcap=node.softcap,
        key_mask=0 if node.key_mask is None else builder.key_masks[node.key_mask],
        first_term=first_term,
        second_term=second_term,
        scratch=builder.allocate_thread_scratch(get_attention_thread_bytes(slot.head_dim)),
        **_locate_cache(builder, slot),
        **_locate_tensor("sinks", node.sinks),
        **_locate_operands(builder, queries=node.queries),
        **_allocate_output(builder, node),
    )
    group_size = head_count // slot.head_count
    heads_per_pass = group_size if group_size < 3 else 4
    kernel = load_kernel("attention.kernel:make_attention_kernel", slot.head_dim, DTYPES[slot.dtype], heads_per_pass)
    builder.add_instruction(kernel, arguments)


def _locate_state(builder: ProgramBuilder, node: ir.RecurrentNode, scratch_bytes: int | None = None) -> dict[str, Any]:
    fields = {"state": 0 if node.state_index is None else make_symbol(("state", node.state_index))}
    if scratch_bytes is not None:
        fields |= {"scratch": builder.allocate_thread_scratch(scratch_bytes) + -1, "thread_bytes": PRIVATE_STRIDE}
    return fields | _allocate_output(builder, node)


@_add_instruction.register
def _add_convolution(node: ir.CausalConvolution, builder: ProgramBuilder) -> None:
    arguments = recurrent.ConvolutionArguments(
        channel_count=node.input.width,
        applies_silu=node.applies_silu,
        state_dtype=DTYPES[node.outputs[0].dtype],
        **_locate_tensor("weight", node.weight),
        **_locate_tensor("bias", node.bias),
        **_locate_operands(builder, x=node.input),
        **_locate_state(builder, node),
    )
    builder.add_instruction(load_kernel("recurrent.kernel:make_convolution_kernel", node.weight.shape[-1]), arguments)


@_add_instruction.register
def _add_delta_rule(node: ir.DeltaRule, builder: ProgramBuilder) -> None:
    sizes = node.keys.width // node.key_head_count, node.values.width // node.beta.width
    arguments = recurrent.DeltaRuleArguments(
        key_head_count=node.key_head_count,
        value_head_count=node.beta.width,
        normalizes_keys=node.normalizes_keys,
        **_locate_operands(
            builder, queries=node.queries, keys=node.keys, values=node.values, log_decay=node.log_decay, beta=node.beta
        ),
        **_locate_state(builder, node, recurrent.get_delta_rule_thread_bytes(*sizes)),
    )
    builder.add_instruction(load_kernel("recurrent.kernel:make_delta_rule_kernel", *sizes), arguments)


@_add_instruction.register
def _add_selective_scan(node: ir.SelectiveScan, builder: ProgramBuilder) -> None:
    sizes = node.input.width // node.log_decay.width, node.keys.width // node.group_count
    arguments = recurrent.SelectiveScanArguments(
        head_count=node.log_decay.width,
        group_count=node.group_count,
        **_locate_operands(builder, x=node.input, log_decay=node.log_decay, keys=node.keys, queries=node.queries),
        **_locate_state(builder, node, recurrent.get_selective_scan_thread_bytes(*sizes)),
    )
    builder.add_instruction(load_kernel("recurrent.kernel:make_selective_scan_kernel", *sizes), arguments)
