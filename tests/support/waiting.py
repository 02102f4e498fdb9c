"""Wait for something to become true."""

import time


def wait_for(condition, timeout=30.0, *, what=None, interval=0.01):
    """Return the first truthy result of `condition()`, or raise TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or condition}; it last gave {result!r}")
        time.sleep(interval)
    return result
