"""seqctl alerts"""

from seqctl.cli import flags, output
from seqctl.monitor import alerts as rules

commands = flags.new_app()


@flags.command(commands)
def alerts() -> None:
    """Print Prometheus alerting rules for the metrics at /metrics.

    Those with the label severity=critical are worth waking someone for. It needs no store.

    Example:
      seqctl alerts > seqctl.rules.yml
    """
    if flags.given.json:
        output.show_json(rules.as_json())
    else:
        output.show(rules.as_yaml())
