"""The reader of image directories that are labelled by class subdirectories, a metadata file or a dataset.json."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path, PurePath

from cfg_core.data.config import DataConfig
from cfg_core.data.images import EncodedImageSource, ImageEntry, is_image
from cfg_core.data.source import (
    escape_invalid_utf8,
    format_indented_list,
    iter_data_file_names,
    iter_data_files,
    list_files,
    list_subdirectories,
)
from cfg_core.data.sources.dataset_json import DATASET_JSON, iter_labelled_images, read_label_entries
from cfg_core.data.sources.idx import is_idx
from cfg_core.data.sources.metadata import METADATA_NAMES, find_metadata_file, iter_metadata_entries, normalize_unicode
from cfg_core.data.sources.shards import find_shards, is_numbered
from cfg_core.data.splits import (
    PathSplitDetector,
    are_splits,
    is_training_split,
    is_unqualified_split,
    parse_split_name,
)
from cfg_core.errors import InputError
from cfg_core.registry import DATASETS

# Research datasets store their images and masks in directories with these names, and their labels in separate files.
_NON_CLASS_DIRECTORY_NAMES = {"images", "imgs", "img", "jpg", "jpegimages", "annotations"}
UNSUPPORTED_FORMAT_HINT = (
    f"Unpack any archive. Pickles, .bin and .mat files are not supported: use one of {DATASETS}, "
    "or save the arrays as x_train, y_train, x_test and y_test in an .npz file."
)


def _has_label_file(directory: Path) -> bool:
    """Return True if `directory` directly contains a metadata.csv, .jsonl or .parquet, or a labelled dataset.json."""
    return bool(find_metadata_file(directory) or read_label_entries(directory))


def _contains_classes(directory: Path) -> bool:
    """Return True if `directory` has any subdirectory, or a metadata file or dataset.json that labels its images."""
    return bool(list_subdirectories(directory)) or _has_label_file(directory)


def _contains_splits(directory: Path) -> bool:
    """Return True if the subdirectories of `directory` are splits rather than classes."""
    names = [path.name for path in list_subdirectories(directory)]
    split_names = list(filter(parse_split_name, names))
    names_with_classes = {name for name in split_names if _contains_classes(directory / name)}
    has_split_majority = len(split_names) > len(names) / 2 and any(map(is_training_split, split_names))
    if not (names_with_classes or has_split_majority or split_names == names) or _has_label_file(directory):
        return False
    return are_splits(names, names_with_classes)


def _is_wrapper_directory(directory: Path) -> bool:
    """Return True if all data is in the single subdirectory of `directory`, as after unpacking an archive."""
    subdirectories = list_subdirectories(directory)
    if len(subdirectories) != 1 or _has_label_file(directory) or any(map(is_image, list_files(directory))):
        return False
    (subdirectory,) = subdirectories
    return _contains_splits(subdirectory) or (_contains_classes(subdirectory) and not _contains_splits(directory))


def _unwrap_split_directory(directory: Path) -> Path:
    """Return the only subdirectory of `directory` if it has the same name and contains classes, else `directory`.

    Unpacking train.zip often produces train/train.
    """
    nested_directory = directory / directory.name
    if list_subdirectories(directory) == [nested_directory] and _contains_classes(nested_directory):
        return nested_directory
    return directory


def _validate_no_nested_datasets(class_directories: list[Path]) -> None:
    """Raise InputError if a presumed class directory has a training split with classes, and so is a dataset."""
    dataset_paths = []
    for directory in class_directories:
        for path in sorted(directory.rglob("*/")):
            if is_training_split(path.name) and len(list_subdirectories(path)) > 1:
                dataset_paths.append(str(path.parent))
    if dataset_paths:
        raise InputError(
            "data.source: the directory contains nested datasets. "
            f"Set data.source to one of them:{format_indented_list(dataset_paths)}"
        )


class ImageDirectorySource(EncodedImageSource):
    """A directory tree of image files, with splits above or below the classes, or without splits."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        super().__init__(path, config)
        self._shards: set[Path] = set()  # The directories in `_class_directories` whose images have no label.
        self._image_names: dict[Path, list[str]] = {}

    def get_input_paths(self) -> Iterable[Path]:
        """Yield every file in the tree, the subdirectories of each split, and each image that a label file lists."""
        yield from super().get_input_paths()
        for directory in self._split_directories:
            # Directories are inputs because an empty class is an error. Metadata may list files outside the source.
            yield from list_subdirectories(directory)
            yield from (Path(str(entry.content)) for entry in self._listed_entries.get(directory, ()))

    def iter_entries(self) -> Iterator[ImageEntry]:
        """Yield the images of all splits, labelled by the split's label file or else by their class directory's name.

        An image in a shard directory, or in a split without class directories, has the label None.
        """
        for split_directory, split in self._split_directories.items():
            if split_directory in self._listed_entries:
                yield from self._listed_entries[split_directory]
                continue
            for directory in self._class_directories[split_directory] or [split_directory]:
                is_class = directory != split_directory and directory not in self._shards
                label = normalize_unicode(escape_invalid_utf8(directory.name)) if is_class else None
                prefix = f"{directory}{os.sep}"
                for name in self._list_image_names(directory):
                    path = prefix + name
                    yield ImageEntry(self.get_display_name(path), path, split or self._get_nested_split(name), label)

    def _get_nested_split(self, name: str) -> str:
        """Return the split of the image at the path `name` within its class directory, or "" if it has none."""
        detector = self._nested_split_detector
        if not detector.has_splits:
            return ""
        return detector.get_split(PurePath(name)) or ""

    @cached_property
    def _split_directories(self) -> dict[Path, str]:
        """The name of each split, keyed by its directory. Without split directories, the root maps to "".

        The root is `path`, or the directory nested in it that contains all the data, as after unpacking an archive. The
        first access records the files outside the splits, or above the root, as skipped.
        """
        root = self.path
        while _is_wrapper_directory(root):
            self._skip_files_in(root, "not in a class directory")
            (root,) = list_subdirectories(root)
        if root != self.path:
            self.add_note(f"The data is read from the directory {self.get_display_name(root)}.")

        if not _contains_splits(root):
            return {root: ""}
        self._skip_files_in(root, "not in a split")
        return {_unwrap_split_directory(directory): directory.name for directory in list_subdirectories(root)}

    @cached_property
    def _listed_entries(self) -> dict[Path, list[ImageEntry]]:
        """The entries of each split directory that has a metadata file or a dataset.json with labels."""
        entries = {}
        for directory, split in self._split_directories.items():
            if metadata_path := find_metadata_file(directory):
                entries[directory] = list(iter_metadata_entries(self, metadata_path, split))
            elif label_entries := read_label_entries(directory):
                entries[directory] = list(iter_labelled_images(self, directory, label_entries, split))
        return entries

    def _skip_files_in(self, directory: Path, reason: str) -> None:
        """Record each file directly in `directory` as excluded from the data, with `reason`."""
        for path in list_files(directory):
            self.skip_file(self.get_display_name(path), reason)

    def _list_image_names(self, directory: Path) -> list[str]:
        """Return the relative paths of the images under `directory`, and record all other files as skipped.

        The directory is scanned only once.
        """
        if directory not in self._image_names:
            image_names = []
            for name in iter_data_file_names(directory):
                if is_image(name):
                    image_names.append(name)
                else:
                    self.skip_file(self.get_display_name(directory / name), "not a supported image format")
            self._image_names[directory] = image_names
        return self._image_names[directory]

    @cached_property
    def _class_directories(self) -> dict[Path, list[Path]]:
        """The class or shard directories of each split directory that has no label file."""
        return {
            directory: self._find_class_directories(directory, is_training=not split or is_training_split(split))
            for directory, split in self._split_directories.items()
            if directory not in self._listed_entries
        }

    def _find_class_directories(self, directory: Path, is_training: bool) -> list[Path]:
        """Return the class or shard subdirectories of a split's `directory`, and record loose files as skipped.

        An empty list means that all images under `directory` are read without labels.

        Raises:
            InputError: If `is_training`, which marks a training split, and the layout provides no valid classes.
        """
        subdirectories = list_subdirectories(directory)
        image_counts = {path: sum(map(is_image, iter_data_file_names(path))) for path in subdirectories}
        top_level_image_count = sum(map(is_image, list_files(directory)))
        if not self.requires_annotations and top_level_image_count > sum(image_counts.values()):
            return []
        if subdirectories:
            self._skip_files_in(directory, "not in a class directory")

        nonempty_directories = [path for path in subdirectories if image_counts[path]]
        if shards := self._select_shards(directory, nonempty_directories, is_training):
            return shards
        if not is_training or (not self.requires_annotations and len(nonempty_directories) == 1):
            return subdirectories

        if not nonempty_directories and not top_level_image_count:
            raise InputError(f"data.source: {directory} contains no images. {_suggest_remedy(directory)}")
        empty_directories = [path for path in subdirectories if not image_counts[path]]
        self._validate_class_directories(directory, nonempty_directories, empty_directories)
        return subdirectories

    def _validate_class_directories(
        self, directory: Path, nonempty_directories: list[Path], empty_directories: list[Path]
    ) -> None:
        """Raise InputError unless the subdirectories of the training split `directory` are valid classes.

        At least two must contain images (`nonempty_directories`). They must not be nested splits, or have a name such
        as images or annotations. `empty_directories`, which contain no images, are allowed only if `for_scoring`.
        """
        split_directories = [path for path in nonempty_directories if parse_split_name(path.name)]
        has_split_names = are_splits([path.name for path in split_directories])
        if has_split_names and (
            split_directories == nonempty_directories or any(map(_contains_classes, split_directories))
        ):
            raise InputError(f"data.source: the split {directory} contains nested splits. Set data.source to it.")
        if not nonempty_directories:
            raise self._build_layout_error(f"{directory} has no class subdirectories with images")
        if empty_directories and not self.for_scoring:
            raise self._build_layout_error(f"the class directory {empty_directories[0]} contains no images")

        for path in nonempty_directories:
            if path.name.lower() not in _NON_CLASS_DIRECTORY_NAMES:
                continue
            if self.for_scoring:
                raise InputError(f"{path} would be scored together with its sibling directories. Specify one of them.")
            raise self._build_layout_error(f"{path} would be read as a class")

        if len(nonempty_directories) == 1:
            raise self._build_layout_error(
                f"{directory} has the single class {nonempty_directories[0].name!r}, but guidance requires at least two"
            )

    def _select_shards(self, directory: Path, subdirectories: list[Path], is_training: bool) -> list[Path]:
        """Return those of `subdirectories` that are shards: numbered directories that group images, but not by class.

        If there are any, add them to `_shards`, add a note, and record the other subdirectories as skipped. There are
        none if `data.numbered_classes` is set.

        Raises:
            InputError: If there are shards in a training split (`is_training`) and training requires labels.
        """
        if self.config.numbered_classes or not subdirectories:
            return []
        is_declared_unlabelled = read_label_entries(directory) == []
        if is_declared_unlabelled and all(is_numbered(path.name) for path in subdirectories):
            shards = subdirectories
        else:
            shards = find_shards(subdirectories)
        if not shards:
            return []

        summary = f"The directories in {directory}, such as {shards[0].name}, are numbered shards and not classes"
        if self.requires_annotations and is_training:
            reason = f"its {DATASET_JSON} has no labels" if is_declared_unlabelled else "no file provides labels"
            raise InputError(
                f"data.source: {summary}, and {reason}. Guidance requires labels: list them in {DATASET_JSON} or "
                "metadata.csv. If each directory is a class, set data.numbered_classes=true."
            )
        self.add_note(
            f"{summary}, so their images have no labels. If they are classes, set data.numbered_classes=true."
        )
        self._shards.update(shards)
        for path in subdirectories:
            if path not in self._shards:
                self.skip_part(f"the directory {self.get_display_name(path)}, since it is not a numbered shard")
        return shards

    @cached_property
    def _nested_split_detector(self) -> PathSplitDetector:
        """The detector of splits below the classes, as in cat/train/1.png, for a source without split directories.

        The first access adds notes on ambiguous directories, and raises InputError if a class is a nested dataset.
        """
        ((root, class_directories),) = self._class_directories.items()
        detector = PathSplitDetector((path, None) for path in self._iter_relative_paths(class_directories or [root]))
        for directory in class_directories:
            if is_unqualified_split(directory.name):
                self.add_note(f"The directory {directory.name} is read as a class, and not as a split.")

        if detector.has_splits:
            _validate_no_nested_datasets(class_directories)
        elif not self._shards:
            for subdirectories in map(list_subdirectories, class_directories):
                if len(subdirectories) > 1:
                    example = self.get_display_name(subdirectories[0])
                    self.add_note(f"A subdirectory of a class directory, such as {example}, is part of that class.")
                    break
        return detector

    def _iter_relative_paths(self, directories: list[Path]) -> Iterator[PurePath]:
        """Yield the path of each image under `directories`, relative to the one that contains it."""
        for directory in directories:
            yield from map(PurePath, self._list_image_names(directory))

    def _build_layout_error(self, problem: str) -> InputError:
        """Return an InputError that states `problem` with the directory layout, and a remedy based on the files."""
        return InputError(f"data.source: {problem}. {_suggest_remedy(self.path)}")


def _suggest_remedy(root: Path) -> str:
    """Return a remedy for an unsupported layout, based on the files under `root`."""
    image_directories = set()
    for path in iter_data_files(root):
        if path.suffix.lower() == ".npz" or is_idx(path):
            return f"To read {path}, set data.source to that file."
        if path.name.lower() in METADATA_NAMES and not parse_split_name(path.parent.name):
            return f"To read {path}, set data.source to its directory."
        if is_image(path):
            image_directories.add(path.parent)
    if not image_directories:
        return UNSUPPORTED_FORMAT_HINT

    # The directory with the most image directories is the most likely parent of the classes.
    ((parent, class_count),) = Counter(directory.parent for directory in sorted(image_directories)).most_common(1)
    is_split = parse_split_name(parent.name) is not None
    metadata_remedy = "list the images in a metadata.csv, with the columns file_name, label and, optionally, split."
    if class_count < 2 or root not in parent.parents or (is_split and parent.parent == root):
        return f"Create a directory of images for each class, or {metadata_remedy}"
    suggested_source = parent.parent if is_split else parent
    return (
        f"If the directories in {parent} are the classes, set data.source to {suggested_source}. Or {metadata_remedy}"
    )
