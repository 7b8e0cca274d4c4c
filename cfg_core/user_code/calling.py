"""Recognising references to user functions, validating their signatures and reporting their errors."""

import inspect
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from cfg_core.errors import InputError
from cfg_core.user_code.locations import PACKAGE_DIRECTORY


def is_code_reference(value: str) -> bool:
    """Return True if `value` has the form `package.module:function` or `file.py:function`."""
    return ":" in value and value.rpartition(":")[2].isidentifier()


@contextmanager
def wrap_user_errors(key: str, *unwrapped_types: type[Exception]) -> Iterator[None]:
    """Convert an exception from user code to an `InputError` with the config `key` and the user's failing line.

    An `InputError`, or an exception of one of `unwrapped_types`, propagates unchanged.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (InputError, *unwrapped_types)):
            raise
        raise InputError(f"{key}: {describe_user_error(error)}") from None


def describe_user_error(error: BaseException) -> str:
    """Return the type of `error`, the last line of user code in its traceback if there is one, and its message."""
    library_prefixes = (PACKAGE_DIRECTORY, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(library_prefixes)]
    location = f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else ""
    message = "\n".join([str(error), *getattr(error, "__notes__", ())])
    return f"{type(error).__name__}{location}: {message}"


def validate_signature(function: Callable[..., Any], key: str, available_names: Collection[str]) -> None:
    """Validate that `function` can be called with keyword arguments from `available_names`.

    Raises:
        InputError: If a required parameter is unavailable or positional-only. The message names the config `key`.
    """
    for name, parameter in inspect.signature(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        is_required = parameter.default is parameter.empty and not is_variadic
        if is_required and (name not in available_names or parameter.kind is parameter.POSITIONAL_ONLY):
            raise InputError(
                f"{key}: {getattr(function, '__name__', function)} has the argument {name}, and is called by name "
                f"with any of {', '.join(available_names)}. Make {name} one of these keyword arguments, or give it a "
                "default value."
            )


def accepts_argument(function: Callable[..., Any], name: str) -> bool:
    """Return True if `function` has a parameter `name`, or accepts `**kwargs`."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
