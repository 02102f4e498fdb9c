"""seqctl demo"""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from seqctl.app import App
from seqctl.cli import flags, output
from seqctl.cli.init import template, write_new
from seqctl.errors import SeqctlError
from seqctl.settings import FILE_NAME, VARIABLES, Settings

commands = flags.new_app()

FOLDER = "seqctl-demo"
NEXT = {
    "seqctl queues stats": "depth and oldest item of each queue",
    "seqctl status": "what is wrong, and what to do",
    "seqctl dead causes": "why messages gave up",
    "seqctl dead requeue": "move them back; the outage is over",
    "seqctl jobs retry": "the same for failed jobs",
    "seqctl worker": "run what waits; Ctrl-C stops it",
    "seqctl backoff": "how long retries wait",
}


@flags.command(commands)
def demo() -> None:
    """Make ./seqctl-demo, and run a real worker in it.

    It uses a SQLite file of its own, whatever store is set, and keeps any edits that you made.

    Example:
      seqctl demo && cd seqctl-demo
    """
    inside = Path.cwd().name == FOLDER and Path("demo.db").exists()
    folder = Path.cwd() if inside else Path(FOLDER).absolute()
    write_new(folder / FILE_NAME, template("demo_settings"))
    write_new(folder / "tasks.py", template("demo_tasks"))
    app, dsn = App(), f"sqlite:///{folder / 'demo.db'}"
    app.use(Settings(db_dsn=dsn))
    app.stores.prepare(upgrade=True)
    _fill(app)
    output.say(f"Made {FOLDER}/ and queued some work. Two receivers are down. A worker starts:", "")
    _work_through_outage(folder, dsn)
    app.send_many("seq_email", [{"v": 1, "run_id": f"run_{n}"} for n in range(4, 9)])
    app.enqueue_many("invoice", [{"n": n} for n in (4, 5)])
    steps = ({} if inside else {f"cd {FOLDER}": ""}) | NEXT
    if flags.given.json:
        output.show_json({"folder": str(folder), "next": list(steps)})
    else:
        lines: Iterable[output.Line] = (
            [(f"  {step:<22}", output.COMMAND), (why and f"# {why}", output.DIM)]
            for step, why in steps.items()
        )
        output.show(["", "Some work gave up, and more is waiting. Try:", "", *lines])
    if elsewhere := [name for name in (*VARIABLES.values(), "SEQ_CONFIG") if os.environ.get(name)]:
        output.say(
            "",
            (f"Your environment would send those elsewhere. First: unset {' '.join(elsewhere)}", output.WARN),
        )


def _fill(app: App) -> None:
    app.send_many("seq_email", [{"v": 1, "run_id": f"run_{n}", "greylisted": n == 2} for n in (1, 2, 3)])
    hosts = enumerate(("shop", "billing", "billing", "billing", "crm"), 1)
    app.send_many(
        "seq_webhooks",
        [{"delivery_id": f"del_{n}", "url": f"https://{host}.example/{n}"} for n, host in hosts],
    )
    app.enqueue_many("invoice", [{"n": n} for n in (1, 2, 3)])


def _work_through_outage(folder: Path, dsn: str) -> None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SEQ_")}
    command = [sys.executable, "-m", "seqctl", "worker", "--drain", "--db", dsn, "--backend", "sqlite"]
    outage = folder / "outage"
    outage.touch()
    try:
        if subprocess.run(command, cwd=folder, env=environment, stdout=2, timeout=60, check=False).returncode:
            raise SeqctlError(
                f"The demo's worker failed. If you edited {FOLDER}/, delete it to start afresh."
            )
    except subprocess.TimeoutExpired:
        raise SeqctlError(
            f"{FOLDER}/ holds work that is paused or delayed. Delete it to start afresh."
        ) from None
    finally:
        outage.unlink(missing_ok=True)
