"""Matmul kernels for packed weights."""
