"""Choosing, grouping, exporting and importing: written once for dead letters and for jobs."""
