"""Attention over packed sequences, and its cache."""
