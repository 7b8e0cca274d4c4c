"""The inputs from which a kind of external model is recognised and constructed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cfg_core.data.config import DataConfig
from cfg_core.data.dataset import Dataset
from cfg_core.errors import InputError
from cfg_core.models.config import ModelConfig
from cfg_core.storage.store import Record


@dataclass(frozen=True)
class ModelSource:
    """One entry of `model.pretrained`, or the value of `model.sampler` or `model.samples`.

    Attributes:
        key: The config key that holds it, such as "model.pretrained".
        location: A path, a path pattern, a name on the hub or the reference of a factory.
        header: The record in the file at `location` if cfg-core stored that file, otherwise None.
    """

    key: str
    location: str
    header: Record | None = None


@dataclass(frozen=True)
class ModelContext:
    """The parts of a study that determine its external models.

    Attributes:
        model_config: The `model` section.
        data_config: The `data` section.
        dataset: The real samples.
        options: One entry of `sample.options`, with which a sampler can be called.
        gpu_count: The value of `train.gpus`, or None to use all GPUs of this machine.
    """

    model_config: ModelConfig
    data_config: DataConfig
    dataset: Dataset
    options: Mapping[str, Any]
    gpu_count: float | None

    @property
    def has_prompts(self) -> bool:
        """Whether `data.prompts` or the data's captions supply prompts."""
        return bool(self.data_config.prompts or self.dataset.captions)


@contextmanager
def name_source_in_errors(source: str | None) -> Iterator[None]:
    """Insert `source` after the config key in the block's `InputError`, unless the message already contains it.

    "key: text" becomes "key (source): text". If `source` is None, the error is unchanged.
    """
    try:
        yield
    except InputError as error:
        if source is None or source in str(error):
            raise
        key, separator, message = str(error).partition(": ")
        raise InputError(f"{key} ({source}){separator}{message}") from None
