"""Converts the layers of a model that is in memory between float and quantized."""
