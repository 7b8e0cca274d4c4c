"""Selecting one of the formats in which diffusers and transformers save a model's weights."""

import json
import pickle
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

Library = Literal["diffusers", "transformers"]

INDEX_PATTERN = "*.index*.json"  # an index lists the shards of one format
_VARIANTS = (None, "fp32", "fp16", "bf16")  # in order of preference
_STEMS = {
    "diffusers": {"safetensors": "diffusion_pytorch_model", "bin": "diffusion_pytorch_model"},
    "transformers": {"safetensors": "model", "bin": "pytorch_model"},
}


@dataclass(frozen=True)
class WeightFiles:
    """The weight files of one model in one format: a single file, or all of its shards.

    Attributes:
        directory: The model's directory.
        names: The file names in `directory`.
        extension: "safetensors" or "bin".
        variant: The precision in the file names, such as "fp16", or None.
    """

    directory: Path
    names: tuple[str, ...]
    extension: str
    variant: str | None

    @property
    def paths(self) -> list[Path]:
        """The path of each file."""
        return [self.directory / name for name in self.names]

    @property
    def is_default_format(self) -> bool:
        """Whether these are safetensors files without a precision, such as fp16, in their names."""
        return self.extension == "safetensors" and self.variant is None

    def load_model(self, model_class: Any, library: Library, dtype: Any) -> Any:
        """Return an instance of `model_class` from `library` with these weights, cast to the torch `dtype`.

        Raises:
            ValueError: If the files of a diffusers model lack a parameter that its config requires.
        """
        arguments = {"variant": self.variant, "use_safetensors": self.extension == "safetensors"}
        if library == "transformers":
            return model_class.from_pretrained(self.directory, dtype=dtype, weights_only=True, **arguments)
        # diffusers takes no `weights_only` argument: it always passes True to torch.load.
        model = model_class.from_pretrained(self.directory, torch_dtype=dtype, **arguments)
        missing = [name for name, parameter in model.named_parameters() if parameter.is_meta]
        if missing:
            raise ValueError(f"{self.paths[0]} lacks {len(missing)} parameter(s) of its config, such as {missing[0]}")
        return model


def select_weight_files(directory: Path, file_names: Collection[str], library: Library) -> WeightFiles | None:
    """Select the weight files to load, by the precision in their names and then by their extension.

    The order of preference is no precision, fp32, fp16 and bf16, and within each, .safetensors before .bin.

    Args:
        directory: The model's directory. It must contain the index files, but need not contain the weights yet.
        file_names: The names of the model's files.
        library: The library that loads the model, which determines the file names.

    Returns:
        The first format that has all of its files, or None.
    """
    for variant, (extension, stem) in product(_VARIANTS, _STEMS[library].items()):
        infix = f".{variant}" if variant else ""
        single_name = f"{stem}{infix}.{extension}"
        index_name = f"{stem}.{extension}.index{infix}.json"
        # If both exist, diffusers loads the shards and transformers loads the single file.
        if index_name in file_names and (library == "diffusers" or single_name not in file_names):
            weight_map = json.loads((directory / index_name).read_bytes())["weight_map"]
            names = tuple(sorted(set(weight_map.values())))
        else:
            names = (single_name,)
        if all(name in file_names for name in names):
            return WeightFiles(directory, names, extension, variant)
    return None


def describe_weight_formats(library: Library) -> str:
    """Return the file names that `select_weight_files` accepts, for an error message."""
    names = " or ".join(f"{stem}.{extension}" for extension, stem in _STEMS[library].items())
    return f"{names}, as one file or with all of its shards, or their fp32, fp16 or bf16 variant"


def read_stored_dtypes(path: Path) -> list[str]:
    """Return the distinct dtypes in a weight file, by their safetensors names, without reading the tensors' data.

    Raises:
        Exception: The file is truncated, is not a weight file, or is a pickle of more than tensors.
    """
    import torch
    from safetensors import safe_open

    if path.suffix == ".safetensors":
        with safe_open(path, framework="pt") as file:
            return sorted({file.get_slice(name).get_dtype() for name in file.keys()})  # noqa: SIM118 (not iterable)
    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ValueError(
            "torch.load(weights_only=True) rejects it, so it is damaged or contains objects other than tensors. "
            "Download it again, or save the model with save_pretrained"
        ) from None
    names = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
    return sorted({names.get(tensor.dtype, str(tensor.dtype)) for tensor in state_dict.values()})
