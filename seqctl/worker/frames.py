"""Reading the frames of other threads without crashing the process."""

import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_reading = threading.Lock()


@contextmanager
def other_threads() -> Iterator[list[list[FrameType]]]:
    """Each thread's frames, outermost first. Read `f_locals` and `cr_frame` only inside the block.

    Python 3.11 makes a frame's object on demand, and may collect garbage halfway through that. A finalizer can then let
    the frame's thread run on and free it, which ends in a segmentation fault. So nothing is collected meanwhile.
    """
    with _reading:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            tops = sys._current_frames().values()
            yield [[frame for frame, _ in traceback.walk_stack(top)][::-1] for top in tops]
        finally:
            if was_enabled:
                gc.enable()
