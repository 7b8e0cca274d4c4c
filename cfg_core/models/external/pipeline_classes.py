"""Matching the data's class names to the labels of a class-conditional pipeline."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cfg_core.data.source import format_indented_list
from cfg_core.errors import InputError
from cfg_core.models.external.pipeline_files import DIT_CLASS_COUNT

# The priorities of the parts of a label's description that a name can match. The lowest wins.
_WHOLE_DESCRIPTION, _FIRST_SYNONYM, _OTHER_SYNONYM = range(3)


class _Occurrence(NamedTuple):
    """One occurrence of a name in `id2label`."""

    label: int
    spelling: str
    priority: int


_SynonymIndex = dict[str, list[_Occurrence]]


def match_class_names(id2label: Mapping[str, str], data_classes: Sequence[str]) -> tuple[str, ...]:
    """Return the pipeline's class names in label order, with the data's spelling for those that the data has.

    Args:
        id2label: The comma-separated synonyms of each label.
        data_classes: The data's class names.

    Returns:
        One name for each of the pipeline's `DIT_CLASS_COUNT` labels. The tuple is empty if matching by name fails
        but the data has exactly that many classes in a compatible order, so that class i is label i.

    Raises:
        InputError: If a class matches no label or several, and the classes cannot be mapped in order.
    """
    descriptions = [id2label.get(str(label), "") for label in range(DIT_CLASS_COUNT)]
    index = _index_synonyms(descriptions)
    ranks_by_class = {name: _rank_labels(name, index) for name in data_classes}

    matched_classes = {}
    for name, ranks in ranks_by_class.items():
        best_labels = [label for label, rank in ranks.items() if rank == min(ranks.values())]
        if len(best_labels) == 1:
            matched_classes[best_labels[0]] = name

    unmatched_classes = [name for name in data_classes if name not in matched_classes.values()]
    if not unmatched_classes:
        class_names = []
        for label, description in enumerate(descriptions):
            default_name = _split_synonyms(description)[0] or str(label)
            if default_name in ranks_by_class:  # A name of the data must appear only at the label that it matched.
                default_name = f"label {label}"
            class_names.append(matched_classes.get(label, default_name))
        return tuple(class_names)

    agrees_with_order = all(
        label in ranks_by_class[name] or not ranks_by_class[name] for label, name in enumerate(data_classes)
    )
    if len(data_classes) == DIT_CLASS_COUNT and agrees_with_order:
        return ()
    raise InputError(
        "model.classes: set it to the pipeline's classes in label order, spelled as in the data. "
        f"These classes match no unique label in the pipeline's id2label:{format_indented_list(unmatched_classes)}"
    )


def _split_synonyms(description: str) -> list[str]:
    """Split a label's `description` at commas, and strip each name."""
    return [synonym.strip() for synonym in description.split(",")]


def _index_synonyms(descriptions: Sequence[str]) -> _SynonymIndex:
    """Map each case-folded description and synonym to its occurrences."""
    index: _SynonymIndex = {}
    for label, description in enumerate(descriptions):
        first_synonym, *other_synonyms = _split_synonyms(description)
        occurrences = [
            _Occurrence(label, description, _WHOLE_DESCRIPTION),
            _Occurrence(label, first_synonym, _FIRST_SYNONYM),
        ]
        occurrences += [_Occurrence(label, synonym, _OTHER_SYNONYM) for synonym in other_synonyms]
        for occurrence in occurrences:
            index.setdefault(occurrence.spelling.casefold(), []).append(occurrence)
    return index


def _rank_labels(name: str, index: _SynonymIndex) -> dict[int, tuple[bool, int]]:
    """Return a sort key for each label that `name` matches, with the lowest key for the best match.

    Letter case takes precedence over priority: in ImageNet, "Cardigan" is a dog and "cardigan" is a garment.
    """
    ranks: dict[int, tuple[bool, int]] = {}
    for query in (name, name.replace("_", " ")):
        for label, spelling, priority in index.get(query.casefold(), []):
            rank = (spelling != query, priority)
            ranks[label] = min(rank, ranks.get(label, rank))
    return ranks
