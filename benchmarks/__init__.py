"""Benchmarks. `python -m benchmarks --help` describes the main one."""
