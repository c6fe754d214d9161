"""Quantize a whole model from the statistics of its activations (`balance=True`)."""

from .pipeline import calibrate_and_quantize, validate_calibration_options

__all__ = ["calibrate_and_quantize", "validate_calibration_options"]
