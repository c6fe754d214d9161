"""Transformers' functions that relate the tokens of a sequence. Each is recorded as one node, not by its operations.

Each `record_*` function takes the `LeafRecorder`, a leaf's result, and the leaf's arguments by name.
"""
