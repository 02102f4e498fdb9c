"""How workers write history. `monitor` reads it.

Each second a worker appends one *batch* of counts, so that no worker waits for another. One worker at a time then
*rolls up* the older batches into *buckets* of a minute, ten minutes and an hour. A reader adds the two together.
"""
