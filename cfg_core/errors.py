"""The errors that reach users as a message and an exit status, without a traceback."""

import re

_MAX_LINE_LENGTH = 1200
_MAX_MESSAGE_LENGTH = 4000


def shorten_text(text: str, max_length: int) -> str:
    """Return `text`, with its middle replaced by " ... " if it is longer than `max_length` characters.

    If `text` contains a URI, it is cut only at whitespace, so that no partial URI remains.
    """
    if len(text) <= max_length:
        return text

    head = text[: max_length * 2 // 3]
    tail = text[-(max_length // 4) :]
    if "://" in text:
        # Truncated words are dropped, because the credentials in a partial URI could not be recognised and redacted.
        head = re.sub(r"(?<!\S)\S*\Z", "", head)
        tail = re.sub(r"\A\S*", "", tail)
    return f"{head} ... {tail}"


class _UserFacingError(Exception):
    """An error whose message has a bounded length, whatever values were formatted into it."""

    def __init__(self, message: object = "") -> None:
        """Store `str(message)`, with each line truncated to `_MAX_LINE_LENGTH` and all to `_MAX_MESSAGE_LENGTH`."""
        lines = [shorten_text(line, _MAX_LINE_LENGTH) for line in str(message).split("\n")]
        super().__init__(shorten_text("\n".join(lines), _MAX_MESSAGE_LENGTH))


class InputError(_UserFacingError, ValueError):
    """An invalid config, data set or argument. The command line exits with status 2."""


class UndertrainedModelError(InputError):
    """An external model cannot be sampled, for a reason that further training may remove."""


class WorkError(_UserFacingError, RuntimeError):
    """A planned task failed or did not complete. The command line exits with status 1."""
