"""Embedding of captions with a frozen, mean-pooled text encoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cfg_core.errors import InputError
from cfg_core.utils.extras import import_extra
from cfg_core.utils.hub import fetch_model_directory, wrap_load_errors
from cfg_core.utils.transformers_loading import load_transformer

_CONFIG_KEY = "data.text_encoder"
_MAX_TOKEN_COUNT = 256


def _get_text_submodule(model: Any) -> Any:
    """Return the part of a transformers model that encodes text."""
    if hasattr(model, "get_text_features"):  # Models such as CLIP and SigLIP also have an image encoder.
        return getattr(model, "text_model", model)
    return model.get_encoder() if model.config.is_encoder_decoder else model


def _load_tokenizer(directory: Path) -> Any:
    """Load the transformers tokenizer in `directory`. If it has no padding token, it pads with its EOS token.

    Raises:
        InputError: If the tokenizer's files are missing or cannot be loaded.
    """
    error_prefix = f"{_CONFIG_KEY}: cannot load a tokenizer from {directory}"
    with wrap_load_errors(error_prefix):
        tokenizer = import_extra("transformers", "hub").AutoTokenizer.from_pretrained(directory)

    # Without its files, transformers may build an empty tokenizer, which gives every caption the same embedding.
    file_names = ("tokenizer.json", "tokenizer_config.json", *tokenizer.vocab_files_names.values())
    if not any((directory / name).is_file() for name in file_names):
        raise InputError(f"{error_prefix}, which has no tokenizer files. Copy them into that directory.")

    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


class TextEncoder:
    """A frozen transformers model that embeds a text as the normalized mean of its last hidden states.

    Args:
        name: The hub name or the directory of the model.

    Attributes:
        directory: The local directory of the model.
        class_name: The transformers class that loads the model.
        submodule_name: The dotted name of the part that encodes text, or "" if that is the whole model.
        max_token_count: The number of tokens to which a prompt is truncated.

    Raises:
        InputError: If the model or its tokenizer cannot be loaded, or if the model does not encode text.
    """

    def __init__(self, name: str) -> None:
        self.directory = fetch_model_directory(name, _CONFIG_KEY)
        model = load_transformer(self.directory, _CONFIG_KEY)
        self._model = _get_text_submodule(model)
        self.class_name = type(model).__name__
        self.submodule_name = next(name for name, module in model.named_modules() if module is self._model)
        self._tokenizer = _load_tokenizer(self.directory)

        max_positions = getattr(self._model.config, "max_position_embeddings", 0)  # Some models use -1 for no limit.
        limits = (_MAX_TOKEN_COUNT, self._tokenizer.model_max_length, max_positions)
        self.max_token_count = min(limit for limit in limits if limit > 0)

        with wrap_load_errors(f"{_CONFIG_KEY}: {name} cannot encode text"):
            self(["a trial"])

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str]) -> Tensor:
        """Return float32 embeddings of shape (len(prompts), E). Each row has a mean square of 1.

        A prompt is truncated to `_MAX_TOKEN_COUNT` tokens, or to the model's limit if that is lower.
        """
        tokens = self._tokenizer(
            list(prompts),
            padding=True,
            truncation=True,
            max_length=self.max_token_count,
            return_attention_mask=True,
            return_tensors="pt",
        )
        hidden_states = self._model(**tokens).last_hidden_state.float()
        pooled = (hidden_states * tokens["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(pooled) * pooled.shape[1] ** 0.5
