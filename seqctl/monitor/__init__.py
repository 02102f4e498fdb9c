"""Reading the state of the stores: statistics, findings, health and metrics."""
