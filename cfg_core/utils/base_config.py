"""The base classes of validated, immutable config sections, and the types of their fields."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from cfg_core.errors import InputError
from cfg_core.utils.formatting import format_config_value, format_short_repr

_MAX_ERROR_COUNT = 10


class BaseConfig(BaseModel):
    """The base class of config sections: frozen pydantic models that reject unknown keys, infinity and NaN.

    Attributes:
        format_1_fields: The space-separated names of the fields that this class had in storage format 1. They enter
            cache keys even at their defaults. Never add a name, since that would change existing keys.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    format_1_fields: ClassVar[str] = ""

    def get_key_fields(self) -> dict[str, Any]:
        """Return the values of the fields that enter cache keys, by name.

        A field added after format 1 is included only if it differs from its default, so that adding a field does not
        invalidate stored results.
        """
        always_included = set()
        for base in type(self).__mro__:
            always_included.update(vars(base).get("format_1_fields", "").split())

        key_fields = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if name in always_included or value != field.get_default(call_default_factory=True, validated_data={}):
                key_fields[name] = value
        return key_fields

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        """Return `values`, or raise ValueError for a key that is not a field, unless the class allows extra keys.

        The message lists the valid keys, which pydantic's error for an extra key does not.
        """
        if isinstance(values, Mapping) and cls.model_config["extra"] == "forbid":
            for key in values:
                if key not in cls.model_fields:
                    user_keys = [name for name, field in cls.model_fields.items() if not field.exclude]
                    raise ValueError(f"unknown key '{key}'; the keys are {', '.join(user_keys)}")
        return values

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values` and return them as an instance.

        Raises:
            InputError: If a value is invalid. The message has one line for each invalid key.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(cls.format_validation_error(error)) from None

    @staticmethod
    def format_validation_error(error: ValidationError) -> str:
        """Format `error` with one line for each distinct invalid value, up to `_MAX_ERROR_COUNT` lines."""
        lines = list(dict.fromkeys(map(_format_error_details, error.errors(include_url=False))))
        if len(lines) > _MAX_ERROR_COUNT:
            lines[_MAX_ERROR_COUNT:] = [f"and {len(lines) - _MAX_ERROR_COUNT:,} more invalid values"]
        return "\n".join(lines)


def _format_error_details(details: Mapping[str, Any]) -> str:
    """Format one entry of `ValidationError.errors()` as "dotted.key: message"."""
    key = ".".join(part for part in details["loc"] if isinstance(part, str))
    if details["type"] == "value_error":
        message = str(details["ctx"]["error"])
    elif details["type"] == "model_type":
        message = f"should be a group of keys and values, not {format_short_repr(details['input'])}"
    else:
        message = f"{details['msg'].removeprefix('Input ')}, not {format_short_repr(details['input'])}"
    return f"{key}: {message}" if key else message


class ComponentConfig(BaseConfig):
    """The config of a registered component, such as a solver. Subclasses add the component's options as fields.

    Users write either the name alone, or a mapping with `name` and the options.

    Attributes:
        name: The component's name in its registry.
        label: The name to display in results. It does not enter cache keys.
    """

    name: str
    label: str | None = Field(None, min_length=1)

    def get_key_values(self) -> dict[str, Any]:
        """Return the JSON values that determine the component's behaviour, for use in a cache key."""
        return self.model_dump(mode="json", include=set(self.get_key_fields()) - {"label"})

    def to_config_value(self) -> str | dict[str, Any]:
        """Return the shortest form for a config file: the name, or a mapping if any field is not at its default."""
        non_defaults = self.model_dump(mode="json", exclude_defaults=True)
        return non_defaults if len(non_defaults) > 1 else self.name

    def __str__(self) -> str:
        """Return the display name: `label` if it is set, else `name` with any non-default options, as in name(a=1)."""
        if self.label:
            return self.label
        non_defaults = self.model_dump(mode="json", exclude_defaults=True, exclude={"name", "label"})
        options = ", ".join(f"{key}={format_config_value(value)}" for key, value in non_defaults.items())
        return f"{self.name}({options})" if options else self.name


def serialize_config(value: Any, key_fields_only: bool = False) -> Any:
    """Convert config sections, components and tuples in `value` recursively to the values of a config file.

    Args:
        value: A config section, or the value of a field.
        key_fields_only: Whether to keep only the fields of each section that enter cache keys.
    """
    if isinstance(value, ComponentConfig):
        return value.to_config_value()
    if isinstance(value, BaseConfig):
        value = value.get_key_fields() if key_fields_only else dict(value)
    if isinstance(value, dict):
        return {key: serialize_config(item, key_fields_only) for key, item in value.items()}
    return [serialize_config(item, key_fields_only) for item in value] if isinstance(value, tuple) else value


Item = TypeVar("Item")


def to_nonempty_list(value: Any) -> Any:
    """Wrap a single value in a list, and return a list or tuple unchanged.

    Raises:
        ValueError: If `value` is an empty list or tuple.
    """
    values = value if isinstance(value, list | tuple) else [value]
    if not values:
        raise ValueError("needs at least one value")
    return values


def remove_duplicates(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Remove duplicates from `values`, keeping the first. Components that differ only in `label` are duplicates.

    Raises:
        ValueError: If two different values have the same display name, which identifies them in the results.
    """
    unique_values: dict[Any, Any] = {}
    for value in values:
        identity = value.model_copy(update={"label": None}) if isinstance(value, ComponentConfig) else value
        unique_values.setdefault(identity, value)

    names = [str(value) for value in unique_values.values()]
    if len(set(names)) < len(names):
        duplicate_name = max(names, key=names.count)
        raise ValueError(f"two entries are both named {duplicate_name!r}. Set a different label on each entry.")
    return tuple(unique_values.values())


def _reject_boolean(value: Any) -> Any:
    """Return `value`, or raise ValueError if it is a boolean, which pydantic would convert to 0 or 1.

    YAML parses `yes` and `no` as booleans.
    """
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


# One value or a non-empty list of values, stored as a tuple without duplicates.
OneOrMany = Annotated[tuple[Item, ...], BeforeValidator(to_nonempty_list), AfterValidator(remove_duplicates)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
PositiveCount = Annotated[int, BeforeValidator(_reject_boolean), Field(gt=0)]
Probability = Annotated[Number, Field(ge=0, le=1)]
