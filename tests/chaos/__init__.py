"""Mixed work under injected faults, and a checker of what the handlers saw. Run it: python -m tests.chaos"""
