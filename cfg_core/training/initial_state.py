"""The weights from which a model with `train.init` starts: those of its source, adapted to the new data's classes."""

import torch
from torch import Tensor

from cfg_core.data.dataset import DataInfo
from cfg_core.errors import WorkError
from cfg_core.models.specs import TrainingSpec
from cfg_core.storage.store import Store

# The label embeddings of a built-in network: a row for each class, followed by that of the null label.
_LABEL_TABLE_KEY = "net.conditioning.label.weight"
# The embeddings of a class among several conditions, which have no null row.
_CONDITION_TABLE_KEY = "prompt_space.encoders.{index}.table.weight"
_GAUSSIAN_PREFIX = "gaussian."


def read_initial_state(store: Store, spec: TrainingSpec) -> dict[str, Tensor] | None:
    """Return the `state_dict` that the network of `spec` starts from, or None if it starts from random weights.

    Classes are matched by name. A class that the source lacks starts from the embedding of the null label or, with
    `data.conditions`, from the mean embedding of that condition's classes.

    The source's Gaussian is omitted, so that it is fitted again. That gives the same values on the same data, and on
    other data it keeps the network's inputs and targets at unit scale.

    Raises:
        WorkError: If the copy of the source checkpoint in `store` is missing or damaged.
    """
    if spec.init is None:
        return None
    record = store.read_record(spec.init.file)
    if record is None:
        raise WorkError(
            f"train.init: {store.format_path(spec.init.file)} is missing or damaged. "
            "Run the study again to copy it from its source."
        )

    tensors = store.read_tensors(spec.init.file)
    state = {name: tensor for name, tensor in tensors.items() if not name.startswith(_GAUSSIAN_PREFIX)}
    source_data = DataInfo.from_mapping(record["recipe"]["data"])
    if source_data.classes != spec.data.classes and not spec.takes_prompts:
        table = state[_LABEL_TABLE_KEY]
        state[_LABEL_TABLE_KEY] = torch.cat([_select_class_rows(table, source_data, spec.data), table[-1:]])

    for index, condition in enumerate(spec.conditions):
        if condition.kind == "class":
            key = _CONDITION_TABLE_KEY.format(index=index)
            table = torch.cat([state[key], state[key].mean(0, keepdim=True)])
            state[key] = _select_class_rows(table, source_data.conditions[index].data, condition.data)
    return state


def _select_class_rows(table: Tensor, source_data: DataInfo, data: DataInfo) -> Tensor:
    """Return the row of `table`, (source classes + 1, F), for each class of `data`. A new class gets the last row."""
    source_rows = {name: row for row, name in enumerate(source_data.classes)}
    return table[[source_rows.get(name, -1) for name in data.classes]]
