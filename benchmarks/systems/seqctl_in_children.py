"""The app of the suite `isolate`. with_seqctl.py produces for it."""

from benchmarks.systems.in_children import compute
from benchmarks.systems.workload import SPEC
from seqctl import App

app = App()
app.job("t0", queue="q0", isolate=SPEC["isolate"])(lambda job: compute(job.payload))
