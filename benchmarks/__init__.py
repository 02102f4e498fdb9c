"""Benchmarks, on servers that they start themselves. See `python -m benchmarks --help`."""
