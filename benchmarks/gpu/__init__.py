"""The GPU benchmark. Run it with `python -m benchmarks.gpu`."""
