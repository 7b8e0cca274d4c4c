"""Alignment: 100 times the cosine similarity of a CLIP or SigLIP model's embeddings of an image and of its prompt."""

import json
from collections.abc import Callable, Sequence
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from cfg_core.data.dataset import DataInfo
from cfg_core.errors import InputError
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.cache import get_or_compute
from cfg_core.utils.extras import get_installed_versions
from cfg_core.utils.hashing import compute_hash
from cfg_core.utils.hub import compute_model_digest, fetch_model_directory, pin_revision, wrap_load_errors
from cfg_core.utils.matmul import use_full_float32
from cfg_core.utils.transformers_loading import import_transformers, load_transformer

DEFAULT_ALIGNMENT_MODEL = "google/siglip-base-patch16-224"
_CONFIG_KEY = "score.alignment"
_BATCH_SIZE = 16


class AlignmentModel(BaseConfig):
    """The image-text model of `score.alignment`.

    Attributes:
        source: A hub name with its revision, or a directory.
        weights: A digest of the model's files.
    """

    source: str
    weights: str

    @classmethod
    def from_source(cls, source: str, data: DataInfo) -> Self:
        """Resolve the hub name or directory `source`, and check that the model loads.

        Raises:
            InputError: If `data` is not images, or `source` is not a loadable image-text model.
        """
        if not data.is_images:
            raise InputError(
                f"{_CONFIG_KEY}: only images can be compared with their prompts, and the samples are values of shape "
                f"{data.shape}. Set {_CONFIG_KEY}=false."
            )
        directory = fetch_model_directory(source, _CONFIG_KEY)
        with wrap_load_errors(f"{_CONFIG_KEY}: cannot read {source}"):
            config = json.loads((directory / "config.json").read_bytes())
        if "text_config" not in config or "vision_config" not in config:
            raise InputError(
                f"{_CONFIG_KEY}: {source} is a {config.get('model_type')} model. "
                "Use an image-text model such as CLIP or SigLIP."
            )

        alignment = cls(source=pin_revision(source, directory), weights=compute_model_digest(directory))
        load_key = compute_hash(_CONFIG_KEY, alignment.weights, get_installed_versions("transformers"))
        get_or_compute("loadable", load_key, lambda: bool(alignment.load(torch.device("cpu"))))
        return alignment

    def load(self, device: torch.device) -> Callable[[Tensor, Sequence[str]], Tensor]:
        """Load the model onto `device`.

        Returns:
            A function from uint8 images (N, C, H, W) and N prompts to their alignments (N,) on the CPU.
        """
        directory = fetch_model_directory(self.source, _CONFIG_KEY)
        network = load_transformer(directory, _CONFIG_KEY).to(device)
        with wrap_load_errors(f"{_CONFIG_KEY}: cannot load the tokenizer and the image processor of {self.source}"):
            processor = import_transformers().AutoProcessor.from_pretrained(directory)

        @torch.no_grad()
        def compute_similarities(images: Tensor, prompts: Sequence[str]) -> Tensor:
            """Compute the cosine similarity (N,) of each image's embedding with that of its prompt, in one batch."""
            inputs = processor(
                text=list(prompts),
                images=[Image.fromarray(image.expand(3, -1, -1).permute(1, 2, 0).numpy()) for image in images],
                truncation=True,
                return_tensors="pt",
                # SigLIP pools its last token, so prompts must be padded as they were in training.
                padding="max_length",
                max_length=network.config.text_config.max_position_embeddings,
            )
            inputs.pop("token_type_ids", None)  # Some tokenizers return these, and no image-text model accepts them.
            with use_full_float32(device):
                outputs = network(**inputs.to(device))
            return torch.cosine_similarity(outputs.image_embeds.float(), outputs.text_embeds.float()).cpu()

        def compute_alignment(images: Tensor, prompts: Sequence[str]) -> Tensor:
            """Compute 100 times the cosine similarity (N,) of each image with its prompt, in batches."""
            similarities = []
            for start in range(0, len(images), _BATCH_SIZE):
                batch = slice(start, start + _BATCH_SIZE)
                similarities.append(compute_similarities(images[batch], prompts[batch]))
            return 100 * torch.cat(similarities)

        return compute_alignment
