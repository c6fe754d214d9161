"""CPU kernels in Numba. `backend` is the entry point; docs/cpu.md describes the design.

A cached kernel loads without Numba: the `arguments` modules must not import it, and only the compiler imports a
`kernel` module.
"""
