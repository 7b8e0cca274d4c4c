"""Caption embeddings from transformers text encoders."""

import json
import string
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers

from cfg_core.data.prompts import TextEncoder
from cfg_core.errors import InputError
from tests.support import require_dependency, require_hub_model

BASE_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_CONFIG = BASE_CONFIG | {
    "vocab_size": 64,
    "max_position_embeddings": 20,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
VISION_CONFIG = BASE_CONFIG | {"image_size": 8, "patch_size": 4}
PROMPTS = ["a cat", "a dog on a log", "a very long caption " * 40]


def build_clip_tokenizer():
    letters = [letter + suffix for letter, suffix in product(string.ascii_lowercase, ("", "</w>"))]
    words = ["<|startoftext|>", "<|endoftext|>", *letters]
    Path("vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    Path("merges.txt").write_text("#version: 0.2\n")
    return transformers.CLIPTokenizer.from_pretrained(".")


def build_siglip_tokenizer():
    require_dependency(find_spec("sentencepiece"), "sentencepiece, of the hub extra")
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROMPTS), model_prefix="pieces", model_type="char", vocab_size=30, minloglevel=2
    )
    return transformers.SiglipTokenizer("pieces.model", model_input_names=["input_ids"])  # Like Google's.


def build_t5(model_class):
    return model_class(transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2))


MODELS = {
    "clip": lambda: transformers.CLIPModel(
        transformers.CLIPConfig(text_config=TEXT_CONFIG, vision_config=VISION_CONFIG)
    ),
    "clip's text model": lambda: transformers.CLIPTextModel(transformers.CLIPTextConfig(**TEXT_CONFIG)),
    "siglip": lambda: transformers.SiglipModel(
        transformers.SiglipConfig(text_config=TEXT_CONFIG, vision_config=VISION_CONFIG)
    ),
    "t5": lambda: build_t5(transformers.T5Model),
    "t5's encoder": lambda: build_t5(transformers.T5EncoderModel),
    "vit": lambda: transformers.ViTModel(transformers.ViTConfig(**VISION_CONFIG)),
}


def save_model(kind, tokenizer=None):
    torch.manual_seed(0)
    model = MODELS[kind]().eval()
    model.save_pretrained("encoder")
    if tokenizer:
        tokenizer.save_pretrained("encoder")
    return model


def compute_expected_embedding(model, tokenizer, prompt):
    with torch.no_grad():
        mean = model(input_ids=tokenizer(prompt, return_tensors="pt").input_ids).last_hidden_state[0].mean(0)
    return mean / mean.square().mean().sqrt()


@pytest.mark.parametrize(
    ("kind", "submodule_name"),
    [
        ("clip", "text_model"),
        ("clip's text model", ""),
        ("siglip", "text_model"),
        ("t5", "encoder"),
        ("t5's encoder", ""),
    ],
)
def test_embedding_is_normalized_mean_of_text_hidden_states(kind, submodule_name):
    tokenizer = build_siglip_tokenizer() if kind == "siglip" else build_clip_tokenizer()
    text_submodule = save_model(kind, tokenizer).get_submodule(submodule_name)
    embeddings = TextEncoder("encoder")(PROMPTS)
    expected = torch.stack([compute_expected_embedding(text_submodule, tokenizer, prompt) for prompt in PROMPTS[:2]])
    torch.testing.assert_close(embeddings[:2], expected, atol=1e-4, rtol=0)
    assert embeddings[2].square().mean() == pytest.approx(1, abs=1e-4)


def test_tokenizer_without_padding_token_gives_same_embeddings():
    tokenizer = build_clip_tokenizer()
    save_model("clip", tokenizer)
    expected = TextEncoder("encoder")(PROMPTS)
    tokenizer.pad_token = None
    tokenizer.save_pretrained("encoder")
    torch.testing.assert_close(TextEncoder("encoder")(PROMPTS), expected)


@pytest.mark.slow
def test_default_encoder_returns_normalized_mean_state():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    require_hub_model(name)
    encoder = TextEncoder(name)
    model, tokenizer = (
        auto.from_pretrained(encoder.directory) for auto in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    torch.testing.assert_close(
        encoder(PROMPTS)[0], compute_expected_embedding(model, tokenizer, PROMPTS[0]), atol=1e-4, rtol=0
    )


def test_missing_tokenizer_raises():
    save_model("clip")
    with pytest.raises(InputError, match=r"data\.text_encoder: .*tokenizer from encoder"):
        TextEncoder("encoder")


def test_vision_model_raises():
    save_model("vit", build_clip_tokenizer())
    with pytest.raises(InputError, match="text_encoder: encoder cannot encode text"):
        TextEncoder("encoder")


def test_truncated_weights_raise():
    save_model("clip", build_clip_tokenizer())
    weights = Path("encoder/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(InputError, match=r"data\.text_encoder: .*model.* encoder"):
        TextEncoder("encoder")


def test_failed_download_reports_cause(monkeypatch):
    def raise_connection_error(*_, **__):
        raise RuntimeError("peer closed connection")  # The errors of httpx and xet are not OSErrors.

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_connection_error)
    with pytest.raises(InputError, match=r"(?s)data\.text_encoder.*peer closed connection"):
        TextEncoder("someone/encoder")
