"""Sequences of kernels that run in one native call."""
