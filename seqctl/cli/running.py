"""seqctl running"""

from seqctl.cli import flags

commands = flags.new_app()


@flags.command(commands)
def running() -> None:
    """Not built yet."""
    raise NotImplementedError
