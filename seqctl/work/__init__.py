"""What the worker and the stores agree on, whether the work is a job, a message or a schedule's tick.

Three types describe one piece of work. Its row (`row.py`) is what the store returned, and never changes. Its attempt
(`attempt.py`) is the worker's record of one run. Its context (`context.py`) is what the handler receives.
"""
