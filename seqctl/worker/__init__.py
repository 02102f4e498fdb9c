"""The worker: claims work, runs its handlers and settles the outcomes."""
