"""Runs the graph of a traced module as Triton launches."""
