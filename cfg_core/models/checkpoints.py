"""Saving and loading checkpoints: safetensors files of EMA weights, with the training spec in the header."""

from typing import Any

import torch
from torch import nn

from cfg_core.errors import InputError
from cfg_core.models.specs import SPEC_CLASSES, TrainingSpec
from cfg_core.storage.store import Record, Store, split_location


def save_checkpoint(store: Store, spec: TrainingSpec, network: nn.Module, history: Record) -> None:
    """Write the weights of `network` to `spec.file`, with `spec` and the entries of `history` in the header."""
    spec_fields = spec.model_dump(mode="json", include=set(spec.get_key_fields()))
    store.write_tensors(spec.file, {"recipe": spec_fields, **history}, network.state_dict())


def restore_network(store: Store, name: str, spec: TrainingSpec, device: torch.device | str) -> Any:
    """Return the network of `spec` with the weights of the file `name`, frozen and in eval mode on `device`."""
    network = spec.build_seeded_network()
    network.load_state_dict(store.read_tensors(name))
    return network.to(device).eval().requires_grad_(False)


def load_stored_checkpoint(store: Store, name: str, device: torch.device | str, trust_code: bool) -> Any:
    """Load the network of a checkpoint from the spec in its header. Nothing is unpickled.

    Args:
        store: The store that contains the checkpoint.
        name: The checkpoint's path in `store`.
        device: The device of the returned network.
        trust_code: Whether to run user code in the header that this machine does not trust yet.

    Returns:
        The frozen network, of the class that the spec's `build_network` returns.

    Raises:
        InputError: If the file is not a valid checkpoint, or contains untrusted user code.
    """
    path = store.format_path(name)
    record = store.read_record(name)
    if record is None or "recipe" not in record:
        raise InputError(f"{path} is not a complete cfg-core checkpoint. Run its study again to recreate it.")

    if record["recipe"]["role"] == "student":
        raise InputError(
            f"{path} is a distilled student, which is loaded through its study. Pass the study's output directory to "
            f"cfg-core sample with --student {record['recipe']['solver_steps']}, or to cfg-core export."
        )

    spec = SPEC_CLASSES[record["recipe"]["role"]].from_mapping(record["recipe"])
    for code in spec.user_code:
        code.require_trust(path, trust_code)
    return restore_network(store, name, spec, device)


def load_checkpoint(checkpoint: str, device: torch.device | str, trust_code: bool) -> Any:
    """Load the network at the path or URI `checkpoint`, as `load_stored_checkpoint` does.

    Raise an `InputError` if `checkpoint` is not a file.
    """
    store, name = split_location(checkpoint)
    if not store.is_file(name):
        raise InputError(
            f"{store.format_path(name)} is not a file. Pass the path of a checkpoint or of an output directory."
        )
    return load_stored_checkpoint(store, name, device, trust_code)
