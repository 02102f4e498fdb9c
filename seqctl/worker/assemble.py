"""Putting a worker together from its sources of work."""

import threading
from collections.abc import Sequence
from functools import partial
from uuid import uuid4

from seqctl.client import Client
from seqctl.jobs.network import Network, NetworkMonitor, Probe
from seqctl.work.source import Source
from seqctl.worker.children.origin import Host, find_origin, is_under_test, refuse_worker_on_import
from seqctl.worker.children.template import Template
from seqctl.worker.children.uses import Children
from seqctl.worker.completions import Completions
from seqctl.worker.dispatcher import Dispatcher
from seqctl.worker.executors import ISOLATED, make_executors
from seqctl.worker.executors.base import Executor, OnEnd
from seqctl.worker.executors.loop import HandlerLoop
from seqctl.worker.handlers import Handlers
from seqctl.worker.heartbeat import Heartbeat, Reporter
from seqctl.worker.held import HeldWork
from seqctl.worker.history.recorder import Recorder
from seqctl.worker.idle import Activity, IdleCheck
from seqctl.worker.maintenance import MaintenanceLoop
from seqctl.worker.options import WorkerOptions
from seqctl.worker.outage import Outage
from seqctl.worker.poller import Poller
from seqctl.worker.process import ForkGuard, allow_open_files
from seqctl.worker.registry import WorkerRegistry
from seqctl.worker.resources import Resources
from seqctl.worker.runner import Runner
from seqctl.worker.sources import Sources
from seqctl.worker.state import WorkerState
from seqctl.worker.watchdog import Watchdog
from seqctl.worker.worker import Parts, Worker


def assemble(client: Client, monitor: NetworkMonitor | None, options: WorkerOptions, app: Host) -> Worker:
    """A worker for the handlers of the client's app."""
    refuse_worker_on_import()
    id, log, settings = uuid4().hex[:12], options.log, client.settings
    state, resources = WorkerState(options.grace_ms), Resources()
    selected = Handlers(client, options, state, resources).select()
    if selected.jobs and not monitor and settings.network:
        monitor = Probe(**settings.network)
    network = Network(monitor if selected.jobs else None, log.warn)
    # Before anything is declared: a slow import would make this worker look lost until its first heartbeat.
    template = Template(partial(find_origin, app, client, options))
    resources.add_first(template.close)
    children, in_process = Children(template, state.wake_main_by, log), is_under_test(client)
    try:
        children.start_for([] if in_process else selected.jobs)
        opener = Sources(client, options, resources)
        sources = opener.open(selected, id, network)
    except BaseException:
        resources.close()
        raise
    allow_open_files(256 + 5 * sum(size for source in sources for size in source.slots.values()))
    for source in sources:
        log.count(source.handlers)

    def executors(on_end: OnEnd) -> dict[str, Executor]:
        local = make_executors(loop, on_end)
        return local | children.executors(on_end) | ({ISOLATED: local["thread"]} if in_process else {})

    loop, fork_guard, activity = HandlerLoop(), ForkGuard(), Activity(len(sources))
    completions = [Completions(state.new_wake_pipe()) for _ in sources]
    by_handler = {h: own for source, own in zip(sources, completions, strict=True) for h in source.handlers}
    runner = Runner(by_handler, executors, loop, fork_guard)
    pollers, maintenance = _loops(sources, completions, runner, children, activity, state, options)
    reporter = Reporter(pollers, maintenance, runner, log, network.is_online, children.problem, settings.name)
    workers = WorkerRegistry(opener.db) if opener.db and not options.schedule else None
    recorder = Recorder(opener.db, id, settings.name, log) if opener.db else None
    parts = Parts(
        state=state,
        pollers=pollers,
        maintenance=maintenance,
        runner=runner,
        loop=loop,
        fork_guard=fork_guard,
        watchdog=Watchdog(pollers, maintenance, runner, log),
        reporter=reporter,
        heartbeat=Heartbeat(id, workers, reporter, state, recorder),
        activity=activity,
        events=client.stores.events,
        handlers=client.registry,
        network=network,
        resources=resources,
    )
    return Worker(id, parts, log, options.supervisor)


def _loops(
    sources: Sequence[Source],
    completions: Sequence[Completions],
    runner: Runner,
    children: Children,
    activity: Activity,
    state: WorkerState,
    options: WorkerOptions,
) -> tuple[list[Poller], list[MaintenanceLoop]]:
    """A poller for each source, and a maintenance loop for each that needs one."""
    log, everything_held = options.log, [HeldWork(source.slots) for source in sources]
    turn, pollers, loops = threading.Lock(), [], []
    for source, ended, held in zip(sources, completions, everything_held, strict=True):
        outage = Outage(source.label, log)
        maintenance = MaintenanceLoop(source.maintenance, outage, state, log)
        idle_check = None
        if options.drain or options.burst:
            idle_check = IdleCheck(
                source, activity, maintenance.catch_up, state, ended.pipe, wait_for_later=options.drain
            )
        dispatcher = Dispatcher(held, runner, children.can_run_candidates, turn, state, log)
        pollers.append(Poller(source, held, ended, dispatcher, outage, idle_check, log))
        if source.maintenance:
            loops.append(maintenance)
    return pollers, loops
