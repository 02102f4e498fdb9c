"""Jobs: background work whose record seqctl owns."""
