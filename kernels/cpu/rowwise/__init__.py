"""Kernels that process each token separately: norms, copies and activation functions."""
