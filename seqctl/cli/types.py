"""seqctl types"""

from seqctl.cli import flags

commands = flags.new_app()


@flags.command(commands)
def types() -> None:
    """Not built yet."""
    raise NotImplementedError
