"""The reader of IDX files, the format of MNIST and its derivatives."""

import gzip
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path

import numpy as np

from cfg_core.data.source import Sample, Source, format_indented_list, list_files
from cfg_core.data.sources.arrays import iter_converted_images
from cfg_core.data.splits import is_training_split
from cfg_core.errors import InputError
from cfg_core.utils.hashing import SHA256_DIGIT_COUNT, compute_content_hash
from cfg_core.utils.hub import wrap_load_errors

_FILE_NAME = re.compile(r"(?P<dataset>.*?)(?P<split>[^-_.]+(?:[-_]set)?)[-_.](?P<kind>images|labels).*ubyte")
_UINT8_MAGIC_NUMBER = 0x800  # The header adds the number of dimensions to this.
# IDX files have no class names, so Fashion-MNIST is identified by the SHA-256 digest of its training labels.
_FASHION_MNIST_LABEL_DIGEST = "657fbd221bfc9f4198cc14b5619cc33ec57c58dd0e47af4d99d6650759e869a7"
_FASHION_MNIST_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)

_SplitFiles = dict[str, dict[str, Path]]  # Keyed by split, and then by "images" or "labels".


def is_idx(path: Path) -> bool:
    """Return True if `path` is a file with a name such as train-images-idx3-ubyte."""
    return bool(_FILE_NAME.match(path.name)) and path.is_file()


def _read_idx(path: Path, dimension_count: int) -> np.ndarray:
    """Return the uint8 array in the IDX file `path`, which may be gzipped.

    Raises:
        InputError: If the file is malformed, or is not uint8 with `dimension_count` axes.
    """
    with wrap_load_errors(f"data.source: {path} is not a valid IDX file"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        header_format = f">{1 + dimension_count}I"
        magic_number, *shape = struct.unpack_from(header_format, content)
        if magic_number != _UINT8_MAGIC_NUMBER + dimension_count:
            raise ValueError(f"its magic number is {magic_number:#x}, not {_UINT8_MAGIC_NUMBER + dimension_count:#x}")
        return np.frombuffer(content, np.uint8, offset=struct.calcsize(header_format)).reshape(shape)


class IdxSource(Source):
    """A dataset of IDX files, optionally gzipped. The path is their directory, or any one of the files."""

    def _find_split_files(self) -> _SplitFiles:
        """Return the paths of one dataset's IDX files, keyed by split and then by "images" or "labels".

        Datasets in one directory differ in their file name prefix. If `path` is a file, its dataset is selected.

        Raises:
            InputError: If `path` is a directory with several datasets, all of which have a prefix.
        """
        datasets: dict[str, _SplitFiles] = defaultdict(lambda: defaultdict(dict))
        for path in list_files(self.path if self.path.is_dir() else self.path.parent):
            match = _FILE_NAME.match(path.name)
            if match and path.is_file():
                datasets[match["dataset"]][match["split"]][match["kind"]] = path

        match = _FILE_NAME.match(self.path.name)
        if match and self.path.is_file():
            return datasets[match["dataset"]]
        if len(datasets) > 1 and "" not in datasets:
            example_paths = [str(min(split_files[max(split_files)].values())) for split_files in datasets.values()]
            raise InputError(
                f"data.source: {self.path} contains several datasets. "
                f"Set data.source to one of these files:{format_indented_list(example_paths)}"
            )
        return datasets[min(datasets)]

    def get_input_paths(self) -> Iterable[Path]:
        """Yield the image and label files of every split of the dataset, even if `path` names only one of them."""
        for files in self._find_split_files().values():
            yield from files.values()

    def iter_samples(self) -> Iterator[Sample]:
        """Yield the labelled greyscale images of the selected splits. EMNIST's are transposed to be upright.

        Raises:
            InputError: If a file is missing or malformed, or if a split's image and label counts differ.
        """
        split_files = self._find_split_files()
        for split, files in split_files.items():
            if "images" not in files or (is_training_split(split) and "labels" not in files):
                missing_kind = "labels" if "images" in files else "images"
                raise InputError(
                    f"data.source: {self.path} lacks the IDX file of {split}-{missing_kind}. "
                    "Copy it into the directory of the other files."
                )

        labels_by_split = self._read_labels(split_files)
        selected_splits = self.select_splits({split: set(labels) for split, labels in labels_by_split.items()})
        for split, is_held_out in selected_splits.items():
            path = split_files[split]["images"]
            images = _read_idx(path, dimension_count=3)
            labels = labels_by_split[split]
            if len(images) != len(labels):
                raise InputError(
                    f"data.source: {path} has {len(images)} images but {len(labels)} labels. "
                    "Use the image and label files of the same dataset."
                )
            if path.name.startswith("emnist"):
                self.add_note("EMNIST stores its images transposed, so they are transposed on reading.")
                images = images.transpose(0, 2, 1)
            yield from map(Sample, iter_converted_images(images[:, None], self), labels, repeat(is_held_out))

    def _read_labels(self, split_files: _SplitFiles) -> dict[str, list[str]]:
        """Return the class name of each sample, keyed by split, and set `classes` for Fashion-MNIST."""
        label_arrays = {}
        for split, files in split_files.items():
            if "labels" in files:
                label_arrays[split] = _read_idx(files["labels"], dimension_count=1)
                label_digest = compute_content_hash([label_arrays[split].tobytes()], SHA256_DIGIT_COUNT)
                if label_digest == _FASHION_MNIST_LABEL_DIGEST:
                    self.classes = _FASHION_MNIST_CLASSES

        class_names = self.classes or [str(label) for label in range(256)]
        labels_by_split = {}
        for split in split_files:
            labels_by_split[split] = [class_names[label] for label in label_arrays.get(split, ())]
        return labels_by_split
