"""Traces a module into `kernels.ir`, and runs it on the kernels. docs/runtime.md describes the design."""
