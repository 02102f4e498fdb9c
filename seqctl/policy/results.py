"""What a handler returned, in the form in which a store keeps it."""

import json
from typing import Any

from seqctl.errors import InvalidInputError
from seqctl.policy import payloads
from seqctl.policy.outcomes import describe
from seqctl.policy.text import storable


def encode_result(result: Any) -> tuple[str | None, str | None]:
    """A result as JSON, or else why not. Both are ASCII, which a database of any encoding accepts."""
    try:
        raw = payloads.encode(result)
        return raw.decode() if raw.isascii() else json.dumps(json.loads(raw), separators=(",", ":")), None
    except InvalidInputError as error:
        reason = storable(str(error).replace(" payload", " result"))
    # Encoding can run the user's code, which must not stop the job from ending.
    except BaseException as error:
        reason = f"The result is not JSON: {describe(error)}"
    return None, reason.encode("ascii", "backslashreplace").decode()
