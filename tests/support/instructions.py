"""Runs one instruction of a CPU program as each thread of a team in turn, on memory that ends at a guard page."""

import ctypes
import mmap
import sys

import torch

from hf_lowbit.kernels.cpu.parallel.arguments import WorkerState
from hf_lowbit.kernels.cpu.program.call_state import CallState
from hf_lowbit.kernels.cpu.structs import NativeBuffer

PRIVATE_STRIDE = 1 << 20
PADDING = 16  # floats after each row of activations


def copy_before_guard_page(tensor):
    if sys.platform == "win32":  # it has no mprotect
        return tensor.clone()
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


class InstructionRunner:
    """With `is_private`, only the running thread's copy of each input is valid: the others are NaN."""

    def __init__(self, thread_count, is_private):
        self.thread_count = thread_count
        self.is_private = is_private
        self.inputs = []

    def add_inputs(self, **tensors):
        """Return the address and stride fields for `tensors`, which are [sequences, tokens, ...]."""
        fields = {}
        for name, tensor in tensors.items():
            rows = torch.nn.functional.pad(tensor.flatten(0, 1).flatten(1), (0, PADDING), value=torch.nan)
            if self.is_private:
                memory = torch.empty(self.thread_count, PRIVATE_STRIDE // 4)[:, : rows.numel()].fill_(torch.nan)
            else:
                memory = copy_before_guard_page(rows)
            self.inputs.append((rows, memory))
            fields |= {name: memory.data_ptr() + self.is_private, f"{name}_stride": 4 * rows.shape[1]}
        return fields

    def add_output(self, row_count, width):
        self.out = torch.full((row_count, width + PADDING), torch.inf)
        return {"out": self.out.data_ptr(), "out_stride": 4 * self.out.shape[1]}

    def add_scratch(self, thread_bytes):
        self.scratch = copy_before_guard_page(torch.full((self.thread_count * thread_bytes // 4,), torch.nan))
        return {"scratch": self.scratch.data_ptr(), "thread_bytes": thread_bytes}

    def run_kernel(self, kernel, arguments, sequence_count=1, token_count=1, first_sequence=0):
        """Return the output rows."""
        call = CallState(*[0] * len(CallState._fields))._replace(
            private_stride=PRIVATE_STRIDE,
            sequence_count=sequence_count,
            token_count=token_count,
            first_sequence=first_sequence,
        )
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(kernel)
        for thread_index in range(self.thread_count):
            for rows, memory in self.inputs if self.is_private else ():
                memory.fill_(torch.nan)[thread_index] = rows.flatten()
            worker = WorkerState(*[0] * len(WorkerState._fields))._replace(
                thread_index=thread_index, thread_count=self.thread_count
            )
            buffers = [NativeBuffer([fields]) for fields in (arguments, worker, call)]
            function(*(buffer.address for buffer in buffers))
        assert (self.out[:, -PADDING:] == torch.inf).all()
        return self.out[:, :-PADDING]
