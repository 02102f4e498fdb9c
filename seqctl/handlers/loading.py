"""Importing what a `module:attribute` setting names."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from seqctl.errors import InvalidInputError, SeqctlError, suggestion
from seqctl.policy.outcomes import describe


def split_spec(spec: str) -> tuple[str, str]:
    """The two names in `module:attribute`. The module may be written as its file."""
    module_name, _, attribute = spec.partition(":")
    module_name = module_name.removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in (*module_name.split("."), attribute)):
        raise InvalidInputError(f"{spec!r} is not module:attribute. Write it like tasks:app.")
    return module_name, attribute


def load_attribute(spec: str, folder: Path | None = None) -> Any:
    """`module:attribute`, imported from the working directory or else from `folder`."""
    module_name, attribute = split_spec(spec)
    sys.path[:0] = [str(path) for path in (Path.cwd(), folder) if path and str(path) not in sys.path]
    try:
        module = import_module(module_name)
    except SeqctlError:
        raise
    except SystemExit as error:
        raise InvalidInputError(
            f"Importing {module_name} called sys.exit({error.code!r}). "
            'Put the code that exits under `if __name__ == "__main__":`. --debug shows where.'
        ) from error
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            nearby = suggestion(module_name, (path.stem for path in Path.cwd().glob("*.py")))
            raise InvalidInputError(f"There is no module {module_name!r} in {Path.cwd()}.{nearby}") from None
        raise InvalidInputError(
            f"Importing {module_name} raised {describe(error)}. --debug shows where."
        ) from error
    if not hasattr(module, attribute):
        raise InvalidInputError(f"{module_name} has no {attribute!r}.{suggestion(attribute, dir(module))}")
    return getattr(module, attribute)
