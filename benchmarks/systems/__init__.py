"""The programs that are measured: one file per system, each run as a producer or a worker."""
