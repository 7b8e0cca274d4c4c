"""Snapshots of a module or function in the caller's memory, from which a study restores independent copies."""

import io
import marshal
import pickle
import weakref
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# The snapshots that something in this process still holds, by digest.
_snapshots: "weakref.WeakValueDictionary[str, Snapshot]" = weakref.WeakValueDictionary()


class TensorRecord(NamedTuple):
    """A copy of a dense tensor. It holds a NumPy array, which Ray shares between the workers of a node.

    Attributes:
        content: The bytes of its elements in row-major order, as a uint8 array.
        dtype: Its dtype.
        shape: Its shape.
        is_parameter: Whether it is an `nn.Parameter`.
        is_on_cpu: Whether the original is on the CPU.
    """

    content: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]
    is_parameter: bool
    is_on_cpu: bool

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "TensorRecord":
        """Copy the values of `tensor`, without its gradient."""
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        content = values.reshape(-1).view(torch.uint8).numpy()
        return cls(content, tensor.dtype, tuple(tensor.shape), isinstance(tensor, nn.Parameter), tensor.is_cpu)

    def build_tensor(self, device: torch.device) -> Tensor:
        """Return a new tensor on `device`, which requires no gradient."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        np.copyto(tensor.reshape(-1).view(torch.uint8).numpy(), self.content)
        tensor = tensor.to(device)
        return nn.Parameter(tensor, requires_grad=False) if self.is_parameter else tensor


class DeviceRecord(NamedTuple):
    """A `torch.device`, which is restored as the device of the tensors that were on it."""

    is_on_cpu: bool


class CodeRecord(NamedTuple):
    """A marshalled code object."""

    content: bytes


class GlobalsRecord(NamedTuple):
    """An initially empty copy of a user module, with its `__package__` and `__file__`. Its functions share it."""

    package: str | None
    file: str | None


Record = TensorRecord | DeviceRecord | CodeRecord | GlobalsRecord


@dataclass(frozen=True, eq=False)
class Snapshot:
    """An immutable copy of a callable, with all code and values that it can reach. It is never written to disk.

    Attributes:
        digest: A digest of its content, which does not depend on devices, file names or line numbers.
        pickles: Consecutive pickles: the callable, the members of user modules, and last the list of its torch modules.
        records: The objects that the pickles reference by index.
    """

    digest: str
    pickles: bytes = field(repr=False)
    records: list[Record] = field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Register the snapshot when it is unpickled, so that a worker finds it by its digest."""
        return register_snapshot, (self.digest, self.pickles, self.records)

    def restore_callable(self, device: torch.device | None, module_name: str) -> Any:
        """Return a new copy of the callable, in which every torch module is frozen and in eval mode.

        Args:
            device: The device of the copy. If the original has tensors on an accelerator, its CPU tensors stay on the
                CPU. If `device` is None, tensors return to the CPU or to the accelerator, wherever they were.
            module_name: The `__name__` in the globals of its functions, which identifies their stack frames.
        """
        stream = io.BytesIO(self.pickles)
        unpickler = _SnapshotUnpickler(stream, self.records, device, module_name)
        objects = []
        while stream.tell() < len(self.pickles):
            objects.append(unpickler.load())

        modules = objects[-1]
        child_ids = {id(child) for module in modules for child in module.children()}
        for module in modules:
            if id(module) not in child_ids:
                module.eval()  # A module may override `train`, as to merge LoRA weights.
        return objects[0]


def register_snapshot(digest: str, pickles: bytes, records: list[Record]) -> Snapshot:
    """Return this process's snapshot with `digest`, which is created from the arguments if there is none."""
    return _snapshots.setdefault(digest, Snapshot(digest, pickles, records))


def find_snapshot(digest: str | None) -> Snapshot | None:
    """Return the snapshot with `digest`, or None if nothing in this process holds it."""
    return _snapshots.get(digest or "")


class _SnapshotUnpickler(pickle.Unpickler):
    """Reads the pickles of a snapshot. The arguments are those of `Snapshot` and of its `restore_callable`."""

    def __init__(self, stream: io.BytesIO, records: list[Record], device: torch.device | None, module_name: str):
        super().__init__(stream)
        self._records = records
        self._module_name = module_name
        self._restored_objects: dict[int, Any] = {}

        cpu = torch.device("cpu")
        uses_accelerator = any(isinstance(record, TensorRecord) and not record.is_on_cpu for record in records)
        self._cpu_target = cpu if uses_accelerator else device or cpu
        self._accelerator_target = device or torch.accelerator.current_accelerator(check_available=True) or cpu

    def persistent_load(self, pid: Any) -> Any:
        """Return the object of `pid`: the index of a record, or a list of a container's type and its elements."""
        if isinstance(pid, list):
            container_type, *elements = pid
            return container_type(elements)
        if pid not in self._restored_objects:
            self._restored_objects[pid] = self._restore_record(self._records[pid])
        return self._restored_objects[pid]

    def _restore_record(self, record: Record) -> Any:
        """Return a new code object, Python module, device or tensor for `record`."""
        if isinstance(record, CodeRecord):
            return marshal.loads(record.content)
        if isinstance(record, GlobalsRecord):
            module = ModuleType(self._module_name)
            vars(module).update(__package__=record.package, __file__=record.file, __builtins__=__builtins__)
            return module
        device = self._cpu_target if record.is_on_cpu else self._accelerator_target
        return device if isinstance(record, DeviceRecord) else record.build_tensor(device)
