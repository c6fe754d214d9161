"""Matmul with packed weights, and dequantization."""
