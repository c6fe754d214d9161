"""Writes, uploads and validates quantized checkpoints."""
