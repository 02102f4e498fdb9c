"""Payload types that msgspec does not know: Pydantic models, and subclasses of str, int and float.

Models are recognised by their methods, so seqctl never imports Pydantic.
"""

from typing import Any, cast

import msgspec

_KINDS = "use JSON's types, a dataclass, a TypedDict or a Pydantic model"
# The base class's own method gives the value, whatever a subclass's __str__ would print.
_SCALARS: tuple[tuple[type, Any], ...] = ((str, str.__str__), (int, int.__int__), (float, float.__float__))


def is_model(kind: Any) -> bool:
    return hasattr(kind, "model_validate_json")


def dump(model: Any) -> Any:
    """msgspec's hook for a value that it cannot encode."""
    kind = type(model)
    for base, exact in _SCALARS:
        if isinstance(model, base):
            return exact(model)
    if not is_model(kind):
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
    for base, _ in _SCALARS:
        if isinstance(kind, type) and issubclass(kind, base):
            return cast(Any, kind)(msgspec.convert(plain, base))
    if not is_model(kind):
        raise TypeError(f"{kind.__name__} cannot describe a payload; {_KINDS}")
    try:
        return kind.model_validate_json(msgspec.json.encode(plain))
    except ValueError as error:  # its own text quotes the payload, which must stay out of logs
        faults = error.errors(include_input=False)[:3]  # type: ignore[attr-defined]
        text = "; ".join(
            f"{fault['msg']} - at `{'.'.join(map(str, ('$', *fault['loc'])))}`" for fault in faults
        )
        raise ValueError(text) from None


to_json = msgspec.json.Encoder(enc_hook=dump).encode


def values_by_key(model: Any, sent: dict[str, Any]) -> dict[str, Any]:
    """A model's values by the keys that it reads them from, given the object that it was built from."""
    kind, config = type(model), model.model_config
    validators = kind.__pydantic_decorators__.model_validators.values()
    if any(validator.info.mode != "after" for validator in validators):
        return sent  # such a validator may read any key, so there is no telling what it ignored
    values = dict(model.model_extra or {})
    for name, field in kind.model_fields.items():
        alias = field.validation_alias
        choices = [choice for choice in getattr(alias, "choices", [alias]) if choice is not None]
        if not choices or config.get("populate_by_name") or config.get("validate_by_name"):
            choices.append(name)
        for choice in choices:
            key, *deeper = getattr(choice, "path", [choice])
            values[key] = sent.get(key) if deeper else getattr(model, name)
    return values
