"""Routing of tokens to MoE experts."""
