"""Loading pretrained `transformers` models."""

from pathlib import Path
from types import ModuleType
from typing import Any

from cfg_core.utils.hub import ModelRepository, wrap_load_errors


def import_transformers() -> ModuleType:
    """Import and return `transformers`, with its progress bars and warnings disabled."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers


def load_transformer(directory: Path, key: str) -> Any:
    """Load a `transformers` model in float32 and evaluation mode, with gradients disabled.

    Only the encoder of an encoder-decoder model such as T5 is loaded, because the files may not contain the decoder.

    Args:
        directory: The model's local directory.
        key: The config key to name in errors.

    Raises:
        InputError: If `directory` has no complete weights, or the model cannot be loaded.
    """
    import torch

    transformers = import_transformers()
    weights = ModelRepository(str(directory), key, ()).select_weights("", "transformers")
    with wrap_load_errors(f"{key}: cannot load a model from {directory}"):
        config_class = type(transformers.AutoConfig.from_pretrained(directory))
        is_text_encoder = config_class in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        model_class = transformers.AutoModelForTextEncoding if is_text_encoder else transformers.AutoModel
        return weights.load_model(model_class, "transformers", torch.float32).eval().requires_grad_(False)
