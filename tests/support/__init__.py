"""Servers, a faulty network and waiting, for the tests and the benchmarks. Nothing here imports pytest."""
