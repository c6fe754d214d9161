"""The native loop over a program's instructions."""

from collections.abc import Callable

from ..compiler.scalar_intrinsics import call_address, make_struct_loader
from ..parallel.synchronization import wait_at_barrier
from .addressing import load_call_state
from .call_state import ProgramInstruction

_load_instruction = make_struct_loader(ProgramInstruction)


def make_program_kernel() -> Callable[..., None]:
    def run_program(call: int, worker: int) -> None:
        state = load_call_state(call)
        for index in range(state.instruction_count):
            instruction = _load_instruction(state.instructions, index)
            if instruction.needs_barrier:
                wait_at_barrier(worker)
            call_address(instruction.kernel, instruction.arguments, worker, call)

    return run_program
