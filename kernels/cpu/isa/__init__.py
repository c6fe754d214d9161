"""The vector operations of each instruction set, and the selection of one."""

import os
from functools import cache

from .avx2 import Avx2, Avx2Vnni
from .avx512 import Avx512Vbmi, Avx512Vnni, Zen4
from .generic import InstructionSet, get_host_features
from .neon import NeonDot

INSTRUCTION_SETS: dict[str, InstructionSet] = {  # fastest first
    isa.name: isa for isa in (Zen4(), Avx512Vbmi(), Avx512Vnni(), Avx2Vnni(), Avx2(), NeonDot(), InstructionSet())
}


def list_supported_isas() -> list[str]:
    """Return the names of the instruction sets that this CPU supports, fastest first."""
    return [name for name, isa in INSTRUCTION_SETS.items() if set(isa.required_features) <= get_host_features()]


@cache
def get_current_isa() -> InstructionSet:
    """Return the instruction set that HF_LOWBIT_ISA names, or else the fastest."""
    name = os.environ.get("HF_LOWBIT_ISA") or list_supported_isas()[0]
    if name not in list_supported_isas():
        raise ValueError(f"HF_LOWBIT_ISA is {name!r}, but this CPU supports only {', '.join(list_supported_isas())}")
    return INSTRUCTION_SETS[name]
