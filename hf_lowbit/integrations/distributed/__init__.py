"""Quantized models on several ranks."""
