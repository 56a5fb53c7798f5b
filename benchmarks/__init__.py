"""Benchmarks. Each prints ratios from one run; see docs/benchmarks.md."""
