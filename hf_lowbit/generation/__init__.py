"""Faster replacements for parts of Transformers' `generate`."""
