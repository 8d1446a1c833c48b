"""The base class of all settings: immutable, and rejecting unknown keys."""

from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from lidarpan.errors import ConfigError


class ConfigKeyError(ValueError):
    """Raised by a validator to attribute an error to `key`, a dotted path relative to the value being validated."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def get_first_error(error: ValidationError) -> ConfigKeyError:
    """Return the first failure in pydantic's `error`, with its full dotted key."""
    details = error.errors()[0]
    cause = details.get("ctx", {}).get("error")
    key_path = [str(key_part) for key_part in details["loc"]]
    if isinstance(cause, ConfigKeyError):
        return ConfigKeyError(".".join([*key_path, cause.key]).strip("."), str(cause))
    if cause is None and details["type"] != "missing":
        cause = f"{details['msg']}, not {details['input']!r}"
    return ConfigKeyError(".".join(key_path), str(cause or "a value is required"))


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and cls.model_config["extra"] == "forbid":
            for key in map(str, values):
                if key not in cls.model_fields:
                    close_matches = get_close_matches(key.lower(), cls.model_fields, n=1)
                    remedy = (
                        f"Did you mean '{close_matches[0]}'?"
                        if close_matches
                        else f"The keys are: {', '.join(cls.model_fields)}."
                    )
                    raise ConfigKeyError(key, f"unknown key. {remedy}")
        return values

    @classmethod
    def parse(cls, values: Any, source: object, context: Any = None) -> Self:
        """Validate `values` with pydantic's `context`, or raise a `ConfigError` naming `source` and the key."""
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as error:
            key_error = get_first_error(error)
            raise ConfigError(str(key_error), source=source, key=key_error.key or None) from error
