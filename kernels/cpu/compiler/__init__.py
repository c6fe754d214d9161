"""Compiles Numba functions and LLVM intrinsics to object code."""
