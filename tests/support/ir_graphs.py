"""Builds graphs of `kernels.ir` by hand, with random arguments."""

import copy

import numpy as np
import torch

from hf_lowbit.kernels import ir
from tests.support.ir_reference import Arguments, KvCache, interpret_graph
from tests.support.weights import compute_relative_error, make_random_weight

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
_CACHE_PADDING_ROWS = 64  # the CPU's attention reads past the last value


def select(operand, features):
    return operand._replace(index=ir.make_index(operand.index.array[np.asarray(features).ravel()]))


def make_number(number, width):
    value = ir.Value(width=1, dtype=torch.float32, constant=float(number))
    return ir.Operand(value=value, index=ir.make_index(np.zeros(width)))


class GraphCase:
    """A graph and the arguments of one call."""

    def __init__(self, device, sequence_count=2, token_count=2, dtype=torch.float32, last_only=False):
        self.graph = ir.Graph(device=device)
        self.arguments = Arguments(inputs=[], last_only=last_only)
        self.shape = (sequence_count, token_count)
        self.dtype = dtype

    def make_tensor(self, *shape, dtype=None):
        return torch.randn(shape).to(self.graph.device, dtype or self.dtype)

    def make_weight(self, row_count, column_count, encoding="fp16", **options):
        """With float codes, no backend quantizes the activations."""
        weight = make_random_weight(row_count, column_count, encoding, seed=int(torch.randint(1000, ())), **options)
        return weight._replace(data=weight.data.to(self.graph.device))

    def add_input(self, tensor):
        self.graph.inputs.append(ir.Value(width=tensor.shape[2], dtype=tensor.dtype))
        self.arguments.inputs.append(tensor.to(self.graph.device))
        return self.graph.inputs[-1].select_all()

    def add_constant(self, width):
        return ir.Value(width=width, dtype=self.dtype, constant=self.make_tensor(width)).select_all()

    def add_node(self, node_type, *widths, **fields):
        outputs = tuple(ir.Value(width=width, dtype=self.dtype) for width in widths)
        self.graph.nodes.append(node_type(outputs=outputs, **fields))
        operands = [value.select_all() for value in outputs]
        return operands if len(operands) > 1 else operands[0]

    def apply(self, function, *operands):
        return self.add_node(ir.Elementwise, operands[0].width, function=function, operands=operands)

    def add_rows(self, width):
        """Return random features, in the form that every node takes."""
        return self.apply("copy", self.add_input(self.make_tensor(*self.shape, width)))

    def add_indices(self, count, limit):
        """Return `count` different indices for each token."""
        indices = self.apply("copy", self.add_input(torch.rand(*self.shape, limit).argsort()[..., :count].contiguous()))
        indices.value.dtype = torch.int64
        return indices

    def concatenate(self, operands, positions):
        positions = tuple(ir.make_index(np.ravel(each)) for each in positions)
        width = sum(operand.width for operand in operands)
        return self.add_node(ir.Concatenate, width, operands=tuple(operands), positions=positions)

    def add_rotated_heads(self, head_count, head_dim, cos, sin):
        """Return random heads after a norm and RoPE, as Qwen3's trace has them."""
        width = head_count * head_dim
        parameters = ir.NormParameters(epsilon=0.1, weight=self.make_tensor(head_dim), offset=1.0)
        x = self.add_node(ir.Norm, width, input=self.add_rows(width), group_size=head_dim, parameters=parameters)
        first, second = np.arange(width).reshape(head_count, 2, -1).swapaxes(0, 1)
        rotated = self.concatenate([self.apply("neg", select(x, second)), select(x, first)], [first, second])
        cos, sin = (select(table, np.arange(width) % table.width) for table in (cos, sin))
        return self.apply("add", self.apply("mul", x, cos), self.apply("mul", rotated, sin))

    def add_slot(self, head_count, head_dim, **positions):
        """Without `positions`, the slot has no cache. Rows that are not in use are NaN."""
        slot = ir.KvSlot(head_count=head_count, head_dim=head_dim, dtype=self.dtype)
        if positions:
            shape = (2, self.shape[0], head_count, positions["stop"] + self.shape[1] + 3, head_dim)
            rows = self.make_tensor(np.prod(shape[:4]) + _CACHE_PADDING_ROWS, head_dim)
            cache = KvCache(states=rows[:-_CACHE_PADDING_ROWS].view(shape), **positions)
            cache.states[:, :, :, : cache.start] = torch.nan
            cache.states[:, :, :, cache.stop :] = torch.nan
            slot.cache_index = len(self.arguments.caches)
            self.arguments.caches.append(cache)
        return slot

    def add_state(self, *shape, dtype=torch.float32):
        self.arguments.states.append(self.make_tensor(self.shape[0], *shape, dtype=dtype))
        return len(self.arguments.states) - 1

    def set_outputs(self, *operands):
        self.graph.outputs = [operand.value for operand in operands]

    def assert_matches_reference(self, runner):
        """Run one call, and compare its outputs, caches and states."""
        expected_arguments = copy.deepcopy(self.arguments)
        expected = interpret_graph(self.graph, expected_arguments)
        actual = runner.run(self.arguments.create_call())
        assert [output.dtype for output in actual] == [value.dtype for value in self.graph.outputs]
        for tensors, arguments in ((actual, self.arguments), (expected, expected_arguments)):
            tensors += [*arguments.states, *(cache.states.nan_to_num(0.0) for cache in arguments.caches)]
        for tensor, reference in zip(actual, expected, strict=True):
            assert tensor.shape == reference.shape
            assert torch.equal(tensor, reference) or compute_relative_error(tensor, reference) < TOLERANCES[self.dtype]
