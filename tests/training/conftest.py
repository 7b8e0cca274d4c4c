"""Fixtures for the training tests."""

import pytest


@pytest.fixture
def set_bf16_support(monkeypatch):
    """A function that overrides whether workers detect bfloat16 support. A CPU without it emulates bfloat16."""

    def set_support(is_supported):
        monkeypatch.setattr("cfg_core.training.worker.has_bf16", lambda device: is_supported)

    return set_support
