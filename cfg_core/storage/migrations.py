"""The version of the stored format, and the conversion of manifests that earlier releases wrote."""

from collections.abc import Mapping
from typing import Any

from cfg_core.errors import InputError

FORMAT_VERSION = 1


def validate_format(record: Mapping[str, Any], name: str) -> None:
    """Raise an InputError if `record`, read from the file `name`, has a later format than `FORMAT_VERSION`."""
    if record["format"] > FORMAT_VERSION:
        raise InputError(
            f"{name} has format {record['format']}, and this version of cfg-core reads formats up to "
            f"{FORMAT_VERSION}. To open it, upgrade cfg-core."
        )


def migrate_manifest(content: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the content of a manifest file of any release to the fields of `Manifest`.

    Args:
        content: The parsed JSON. It is not modified.

    Returns:
        The fields in their current form. A field that the release did not write is omitted, and takes its default.
    """
    fields = {key: value for key, value in content.items() if key != "format"}
    fields["pretrained"] = _migrate_external_models(content.get("pretrained"))
    if not content.get("revision") and not content.get("floors"):
        # At revision 0, the reference files also hold the scores of the held-out data.
        fields["floors"] = content.get("references", {})
    return fields


def _migrate_external_models(content: list[dict[str, Any]] | dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return the external models as a list. The first release wrote a single model, or null."""
    if not content:
        return []
    return content if isinstance(content, list) else [content]
