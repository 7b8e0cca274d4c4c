"""The built-in datasets. Each download is cached, and verified against its publisher's MD5 checksum."""

import os
import pickle
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import distribution
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from cfg_core.data.config import DataConfig
from cfg_core.data.source import Sample, Source
from cfg_core.data.sources.arrays import iter_converted_images
from cfg_core.data.sources.idx import IdxSource
from cfg_core.errors import InputError
from cfg_core.utils.cache import get_cache_directory

_DIGITS_PIXEL_RANGE = (0, 16)


class Digits(Source):
    """The 1,797 8×8 digits that scikit-learn bundles (Alpaydin and Kaynak, UCI)."""

    def __init__(self, config: DataConfig) -> None:
        # The file is located without importing scikit-learn, which would take longer than a cached study.
        path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        super().__init__(Path(str(path)), config)

    def iter_samples(self) -> Iterator[Sample]:
        """Yield every digit as a training image, with its pixels rescaled from [0, 16] to [0, 255]."""
        table = np.loadtxt(self.path, delimiter=",", dtype=np.uint8)
        labels = [str(label) for label in table[:, -1]]
        images = iter_converted_images(table[:, :-1].reshape(-1, 1, 8, 8), self, _DIGITS_PIXEL_RANGE)
        return map(Sample, images, labels, repeat(False))


class CifarSource(Source):
    """A CIFAR-10 or CIFAR-100 archive (Krizhevsky). It is unpickled, so its checksum must have been verified."""

    def get_input_paths(self) -> Iterable[Path]:
        """Return the .tar.gz archive in the download directory `path`."""
        return self.path.glob("*.tar.gz")

    def iter_samples(self) -> Iterator[Sample]:
        """Yield the images of the selected splits, with fine labels for CIFAR-100, and set `classes`."""
        batches = self._unpickle_archive()
        metadata = batches.pop("batches.meta", None) or batches.pop("meta")
        class_names = metadata.get("label_names") or metadata["fine_label_names"]
        self.classes = class_names

        selected_splits = self.select_splits({"train": set(class_names), "test": set(class_names)})
        for name, batch in batches.items():
            split = "test" if name.startswith("test") else "train"
            if split not in selected_splits:
                continue
            labels = [class_names[label] for label in batch.get("labels") or batch["fine_labels"]]
            images = iter_converted_images(batch["data"].reshape(-1, 3, 32, 32), self)
            yield from map(Sample, images, labels, repeat(selected_splits[split]))

    def _unpickle_archive(self) -> dict[str, dict[str, Any]]:
        """Return the data batches and the metadata in the archive, keyed by file name."""
        (path,) = self.get_input_paths()
        contents = {}
        with tarfile.open(path) as archive:
            for member in archive:
                name = Path(member.name).name
                if not (name.startswith(("data_batch", "train", "test")) or name.endswith("meta")):
                    continue
                if file := archive.extractfile(member):
                    contents[name] = pickle.load(file, encoding="latin1")
        return contents


@dataclass(frozen=True)
class DownloadableDataset:
    """A published dataset that is downloaded on first use.

    Attributes:
        name: Its name in `data.source`, and its subdirectory in the cache and on a mirror.
        base_url: The URL of its directory. The environment variable CFG_CORE_MIRROR overrides it.
        md5_checksums: The checksum of each file, keyed by file name.
        reader: The source class that reads the directory of downloaded files.
    """

    name: str
    base_url: str
    md5_checksums: dict[str, str]
    reader: type[Source]

    def __call__(self, config: DataConfig) -> Source:
        """Download the files that are not cached, and return their reader.

        Raises:
            InputError: If a download fails or has the wrong checksum.
        """
        import pooch

        mirror = os.environ.get("CFG_CORE_MIRROR")
        base_url = f"{mirror.rstrip('/')}/{self.name}/" if mirror else self.base_url
        directory = get_cache_directory("downloads") / self.name
        for file_name, checksum in self.md5_checksums.items():
            try:
                pooch.retrieve(base_url + file_name, f"md5:{checksum}", file_name, directory)
            except (OSError, ValueError) as error:
                reason = "checksum mismatch" if "hash of downloaded" in str(error) else type(error).__name__
                raise InputError(
                    f"data.source: cannot download {file_name} of {self.name} ({reason}). "
                    f"Copy the file to {directory}, or set data.source to a local copy of the data."
                ) from None

        source = self.reader(directory, config)
        source.is_benchmark = True
        return source


MNIST = DownloadableDataset(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
    IdxSource,
)
FASHION_MNIST = DownloadableDataset(
    "fashion-mnist",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    {
        "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    },
    IdxSource,
)
_CIFAR_BASE_URL = "https://www.cs.toronto.edu/~kriz/"
CIFAR10 = DownloadableDataset(
    "cifar10", _CIFAR_BASE_URL, {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}, CifarSource
)
CIFAR100 = DownloadableDataset(
    "cifar100", _CIFAR_BASE_URL, {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"}, CifarSource
)
