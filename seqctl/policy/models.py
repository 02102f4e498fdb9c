"""Pydantic models as payloads. They are known by their methods, so seqctl never imports Pydantic."""

from typing import Any

import msgspec

_KINDS = "use JSON's types, a dataclass, a TypedDict or a Pydantic model"


def dump(model: Any) -> Any:
    """msgspec's hook for a value that it cannot encode."""
    kind = type(model)
    if not hasattr(kind, "model_validate_json"):
        raise TypeError(f"it holds a {kind.__name__}; {_KINDS}")
    plain = model.model_dump(mode="json", by_alias=True, round_trip=True)
    if load(kind, plain) != model:
        raise ValueError(
            f"this {kind.__name__} would reach its handler changed. "
            "Look for a SecretStr, a NaN, an excluded field or a union without a tag"
        )
    return plain


def load(kind: Any, plain: Any) -> Any:
    """msgspec's hook for a type that it cannot decode."""
    if not hasattr(kind, "model_validate_json"):
        raise TypeError(f"{kind.__name__} cannot describe a payload; {_KINDS}")
    try:
        return kind.model_validate_json(msgspec.json.encode(plain))
    except ValueError as error:  # its own text quotes the payload, which must stay out of logs
        faults = error.errors(include_input=False)[:3]  # type: ignore[attr-defined]
        text = "; ".join(
            f"{fault['msg']} - at `{'.'.join(map(str, ('$', *fault['loc'])))}`" for fault in faults
        )
        raise ValueError(text) from None
