"""Child processes that run handlers, for `isolate=True` and for poison candidates.

A worker has threads and open connections, so it never forks. It starts a *template*: a new interpreter that imports
the app, and then forks each child.

In the worker, `origin.py` works out how to import the app again, `template.py` starts the template and asks it for
children, and `child.py` is the handle of one child. The template runs `forker.py`, and a child runs `serving.py`.
`wire.py` is what passes between a worker and a child, over a `channel.py`. The rest of the worker uses `uses.py`.
"""
