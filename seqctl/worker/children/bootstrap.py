"""The script that becomes the template process. It sets the worker's import path first, which may hold seqctl."""

import json
import os
import sys
from importlib import import_module

PATH_VARIABLE = "SEQCTL_CHILD_PATH"

if __name__ == "__main__":
    sys.path[:] = json.loads(os.environ.pop(PATH_VARIABLE))
    import_module("seqctl.worker.children.forker").main(int(sys.argv[1]))
