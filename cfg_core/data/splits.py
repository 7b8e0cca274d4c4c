"""Detection of training and held-out splits from the names of directories, files and arrays, and from cell values."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import PurePath
from typing import NamedTuple

# In order of preference. Hugging Face's `datasets` uses the same keywords, except for trainval, trn and the last four.
_ROLE_BY_KEYWORD = {
    **dict.fromkeys(["train", "training", "trainval", "trn"], "train"),
    **dict.fromkeys(["val", "validation", "valid", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "t10k", "tst", "holdout", "heldout"], "test"),
}
_GENERIC_WORD = "(?:dataset|data|set|split|images|imgs|samples|part)"  # As in train_set.
_LETTER = r"[^\W\d_]"
_CAMEL_CASE_BOUNDARY = "(?-i:(?<=[a-z])(?=[A-Z]))"
_WORD_START = f"(?:(?<!{_LETTER})|{_CAMEL_CASE_BOUNDARY})"
_WORD_END = f"(?:(?!{_LETTER})|{_CAMEL_CASE_BOUNDARY})"
_KEYWORD_PATTERN = re.compile(
    f"{_WORD_START}({'|'.join(_ROLE_BY_KEYWORD)}|h[eo]ld[-_ ]out){_GENERIC_WORD}?{_WORD_END}", re.IGNORECASE
)


class SplitName(NamedTuple):
    """A parsed name that contains a split keyword.

    Attributes:
        affix_rank: 0 for a bare keyword (train), 1 with a generic word or a number (train_set, train2017), and 2 with
            a qualifier (seg_train).
        keyword_rank: The index of the keyword in the order of preference.
        role: "train", "validation" or "test".
        qualifier: The other letters of the name, without generic words: "seg" for seg_train.
    """

    affix_rank: int
    keyword_rank: int
    role: str
    qualifier: str


def parse_split_name(name: str) -> SplitName | None:
    """Return the role (train, validation or test) and rank of `name`, or None if it has no keyword such as "val"."""
    match = _KEYWORD_PATTERN.search(name)
    if not match:
        return None

    keyword = re.sub("[-_ ]", "", match[1].casefold())
    affixes = name[: match.start()] + name[match.end() :]
    qualifier = re.sub(rf"{_GENERIC_WORD}|[\W\d_]", "", affixes.lower())
    if match[1] == name:
        affix_rank = 0
    elif not qualifier:
        affix_rank = 1
    else:
        affix_rank = 2
    return SplitName(
        affix_rank=affix_rank,
        keyword_rank=list(_ROLE_BY_KEYWORD).index(keyword),
        role=_ROLE_BY_KEYWORD[keyword],
        qualifier=qualifier,
    )


def is_unqualified_split(name: str) -> bool:
    """Return True if `name` is a split keyword with at most generic words or numbers: train_set, not bullet_train."""
    parsed = parse_split_name(name)
    return parsed is not None and not parsed.qualifier


def is_training_split(name: str) -> bool:
    """Return True if the first split keyword in `name` is train, training, trainval or trn."""
    parsed = parse_split_name(name)
    return parsed is not None and parsed.role == "train"


def is_held_out_split(name: str) -> bool:
    """Return True if the first split keyword in `name` denotes validation or test data, such as val, dev or test."""
    parsed = parse_split_name(name)
    return parsed is not None and parsed.role != "train"


def _parse_split_names(names: Iterable[str]) -> dict[str, SplitName]:
    """Map each of `names` that contains a split keyword, such as train or val, to its parsed form."""
    parsed_names = {name: parse_split_name(name) for name in names}
    return {name: parsed for name, parsed in parsed_names.items() if parsed}


def are_splits(names: Collection[str], names_with_classes: Collection[str] = ()) -> bool:
    """Return True if sibling names denote splits rather than classes, which may also be named train or test_tube.

    They denote splits if any of these holds:

    - Two names differ in role (train, validation or test) and have the same qualifier, as seg_train and seg_test do.
    - One of `names_with_classes` is a split name without a qualifier, such as train or train_set.
    - `names_with_classes` is not empty, and all `names` contain a split keyword.

    Args:
        names: The names of sibling directories or files.
        names_with_classes: Those of `names` that contain classes.
    """
    parsed_names = _parse_split_names(names)
    roles_by_qualifier = defaultdict(set)
    for parsed in parsed_names.values():
        roles_by_qualifier[parsed.qualifier].add(parsed.role)
    if any(len(roles) > 1 for roles in roles_by_qualifier.values()):
        return True

    all_have_keywords = len(parsed_names) == len(names)
    return any(all_have_keywords or is_unqualified_split(name) for name in names_with_classes)


def select_preferred_splits(names: Iterable[str]) -> list[str]:
    """Return the most conventional split name in `names`, or all that tie, such as train1 and train2.

    A bare keyword precedes one with affixes (val, then val_set, then seg_val). Among equals, training precedes
    validation, which precedes test. The list is empty if no name contains a split keyword.
    """
    ranks = {name: (parsed.affix_rank, parsed.keyword_rank) for name, parsed in _parse_split_names(names).items()}
    best_rank = min(ranks.values(), default=None)
    return [name for name, rank in ranks.items() if rank == best_rank]


def select_training_splits(names: Collection[str]) -> list[str]:
    """Return the splits to train on, or an empty list if they are ambiguous.

    These are the preferred names with a training keyword, or else the unnamed split "", or else the only name that
    has no split keyword.
    """
    if training_splits := select_preferred_splits(filter(is_training_split, names)):
        return training_splits
    if "" in names:
        return [""]
    unrecognized_names = [name for name in names if not parse_split_name(name)]
    return unrecognized_names if len(unrecognized_names) == 1 else []


def strip_file_number(stem: str) -> str:
    """Remove the number that distinguishes the files of one split: train_003 and 3_train both become train."""
    match = _KEYWORD_PATTERN.search(stem)
    keyword_end = match.end() if match else 0
    prefix = re.sub(r"^\d+[-_. ]", "", stem[:keyword_end])
    suffix = re.sub(r"[-_. ]\d.*|[-_. ]*\d+$", "", stem[keyword_end:])
    return prefix + suffix


def resolve_nested_split(outer_split: str, row_split: str | None) -> str:
    """Return the split of a row that declares `row_split` inside a file or directory of the split `outer_split`.

    It is `outer_split` if that is a validation or test split, or if `row_split` is None. Otherwise it is `row_split`.
    """
    if row_split is None or is_held_out_split(outer_split):
        return outer_split
    return row_split


def _get_stem_split(path: PurePath) -> str:
    """Return the stem of `path` without its file number (train for train_003.png), or "" if it names no split."""
    return strip_file_number(path.stem) if parse_split_name(path.stem) else ""


class PathSplitDetector:
    """Detects splits in relative file paths.

    The splits are the shallowest level of directories whose names denote splits. Without such a level, they are the
    file stems, if more than half of those contain a split keyword.

    Args:
        labelled_paths: The path of each file, and its label if that is known.

    Attributes:
        has_splits: Whether the paths denote splits.
    """

    def __init__(self, labelled_paths: Iterable[tuple[PurePath, str | None]]) -> None:
        labels_by_depth: dict[int, dict[str, set[str | None]]] = defaultdict(lambda: defaultdict(set))
        stem_split_counts: Counter[str] = Counter()
        for path, label in labelled_paths:
            # A directory or a file that is named after its class is not a split.
            for depth, directory_name in enumerate(path.parts[:-1]):
                if directory_name != label:
                    labels_by_depth[depth][directory_name].add(label)
            stem_split = "" if strip_file_number(path.stem) == label else _get_stem_split(path)
            stem_split_counts[stem_split] += 1

        self._split_depth: int | None = None
        for depth, labels_by_directory in labels_by_depth.items():
            names_with_classes = {name for name, labels in labels_by_directory.items() if len(labels) > 1}
            if len(labels_by_directory) > 1 and are_splits(labels_by_directory, names_with_classes):
                self._split_depth = depth
                break

        has_keyword_majority = stem_split_counts[""] < stem_split_counts.total() / 2
        self._has_stem_splits = has_keyword_majority and are_splits(stem_split_counts)
        self.has_splits = self._has_stem_splits or self._split_depth is not None

    def get_split(self, path: PurePath) -> str | None:
        """Return the split of `path`: "" if it is outside every split, and None if the paths denote no splits."""
        if self._split_depth is not None:
            directory_names = path.parts[:-1]
            return directory_names[self._split_depth] if self._split_depth < len(directory_names) else ""
        return _get_stem_split(path) if self._has_stem_splits else None
