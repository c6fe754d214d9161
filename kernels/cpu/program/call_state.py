"""What every instruction of a program can read about the current call."""

from typing import NamedTuple


class CallState(NamedTuple):
    """An instruction is called as `kernel(arguments, worker, address of this struct)`, on every thread.

    Rows of activations are fp32, and ordered by sequence, then token. At least 64 bytes after a row are readable. An
    odd address is private: `addressing.resolve_address` maps it to the calling thread's own copy.
    """

    instructions: int
    instruction_count: int
    private_stride: int  # between the private memory of consecutive threads
    sequence_count: int  # of this chunk
    token_count: int
    first_sequence: int  # the offset of this chunk in the caller's batch
    first_token: int  # the offset of this chunk in the caller's new tokens
    has_index_error: int  # set by an instruction that replaced an invalid index with 0


class ProgramInstruction(NamedTuple):
    kernel: int
    arguments: int
    needs_barrier: int  # before it
