"""seqctl serve"""

import signal
import threading
from typing import Annotated

import typer

from seqctl.cli import flags, output
from seqctl.cli.writes import report

commands = flags.new_app()


@flags.command(commands)
def serve(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="A bare port means loopback.")
    ] = "127.0.0.1:8080",
) -> None:
    """Serve the health endpoints and Prometheus metrics.

    /v1/engine/health takes SEQ_ADMIN_KEY as a bearer token; /v1/admin/engine/health and /metrics take
    SEQ_ADMIN_TOKEN. /healthz and /readyz are open.

    Example:
      SEQ_ADMIN_TOKEN=... seqctl serve --listen 0.0.0.0:8080
    """
    from seqctl.monitor.server import Server

    app = flags.connect(reachable=False)
    for name, secret in (
        ("SEQ_ADMIN_KEY", app.settings.admin_key),
        ("SEQ_ADMIN_TOKEN", app.settings.admin_token),
    ):
        if not secret:
            output.hint(f"{name} is not set, so its endpoints refuse everyone.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        url = Server(app.stores, app.settings).start(listen)
        report(f"Listening on {url}", url=url)
        threading.Event().wait()
    except KeyboardInterrupt:
        flags.given.exit_hard = True
