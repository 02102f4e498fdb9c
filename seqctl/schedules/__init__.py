"""Schedules: when they tick, and their ticks as work."""
