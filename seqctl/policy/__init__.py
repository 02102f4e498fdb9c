"""Decisions, as pure functions: nothing here touches a store, a clock or a terminal."""
