"""Prepares a model in `from_pretrained` for a float, hf-lowbit or third-party checkpoint."""
