"""seqctl alerts"""

from seqctl.cli import flags

commands = flags.new_app()


@flags.command(commands)
def alerts() -> None:
    """Not built yet."""
    raise NotImplementedError
