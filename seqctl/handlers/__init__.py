"""Handlers: the registry of an app's functions, and the built-in ones for commands and URLs."""
