"""seqctl history"""

from seqctl.cli import flags

commands = flags.new_app()


@flags.command(commands)
def history() -> None:
    """Not built yet."""
    raise NotImplementedError
