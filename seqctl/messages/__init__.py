"""Messages: hints that point at rows which something else owns."""
