"""PEFT adapters on quantized layers."""
