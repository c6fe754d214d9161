"""Runs a kernel on several threads."""
