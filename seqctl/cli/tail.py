"""seqctl tail"""

from seqctl.cli import flags

commands = flags.new_app()


@flags.command(commands)
def tail() -> None:
    """Not built yet."""
    raise NotImplementedError
