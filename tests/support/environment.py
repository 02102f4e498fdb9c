"""Keep a developer's own settings, and so their own servers, out of reach."""

import os


def forget_settings():
    for name in [name for name in os.environ if name.startswith(("SEQ_", "PG"))]:
        del os.environ[name]
