"""Capture of a module or function in a snapshot, in one pass that both copies and hashes it.

A study runs only copies that are restored from the snapshot. So its digest covers everything that the study runs, and
the caller's objects are never called or modified.
"""

import hashlib
import io
import marshal
import threading
from functools import lru_cache
from operator import itemgetter
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

from cfg_core.user_code import reducers
from cfg_core.user_code.modules import is_library_module
from cfg_core.user_code.snapshot import (
    CodeRecord,
    DeviceRecord,
    GlobalsRecord,
    Record,
    Snapshot,
    TensorRecord,
    register_snapshot,
)

_PICKLE_PROTOCOL = 4  # With this protocol, an array's reduction contains its bytes, which are then hashed.
_HEAP_TYPE_FLAG = 1 << 9  # Python sets this flag on every class that a class statement creates.
_SCALAR_TYPES = (type(None), bool, int, float, str)
_LOCK_FACTORIES = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
# This entry of a diffusers config is a list that was made from a set, so its order differs between processes.
_DIFFUSERS_DEFAULTS_KEY = "_use_default_values"
# The attributes that determine what a code object computes, apart from its constants.
_CODE_ATTRIBUTES = (
    *("co_code", "co_exceptiontable", "co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags"),
)


def unwrap_module(value: Any) -> Any:
    """Return `value` without the wrappers of `torch.compile` and data parallelism around it."""
    value = reducers.unwrap_compiled(value)
    return unwrap_module(value.module) if isinstance(value, reducers.PARALLEL_WRAPPER_TYPES) else value


def capture_snapshot(value: Any) -> Snapshot:
    """Copy and hash the callable `value`, with the code, tensors and other values that it can reach.

    The caller's classes are copied whole, and its functions with their closures and the globals that they read. Of its
    Python modules, the members that this code names are copied. Installed packages are referenced by name.
    """
    stream = io.BytesIO()
    pickler = _SnapshotPickler(stream)
    pickler.dump(unwrap_module(value))
    while assignments := pickler.pop_module_members():
        pickler.dump(assignments)
    digest = pickler.sha256.hexdigest()

    pickler.dump(pickler.torch_modules)
    return register_snapshot(digest, stream.getvalue(), pickler.records)


def _describe_constant(constant: Any) -> Any:
    """Return a value whose `repr` identifies a constant or a code object, without file names and line numbers."""
    if isinstance(constant, CodeType):
        return [getattr(constant, name) for name in _CODE_ATTRIBUTES], _describe_constant(constant.co_consts)
    if isinstance(constant, tuple):
        return tuple(map(_describe_constant, constant))
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _is_dense_tensor(value: Any) -> bool:
    """Return True if `value` is a plain tensor or parameter that holds all of its values."""
    if type(value) not in (Tensor, nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)


class _Assignment:
    """An object that sets `attributes` on the copy of `module` when it is unpickled."""

    def __init__(self, module: ModuleType, attributes: dict[str, Any]) -> None:
        self._arguments = (module, attributes)

    def __reduce__(self) -> reducers.Reduction:
        return reducers.set_attributes, self._arguments


class _Namespace:
    """A placeholder for a user's module with the globals `function_globals`, which is pickled as `record`."""

    def __init__(self, function_globals: dict[str, Any]) -> None:
        self.record = GlobalsRecord(function_globals.get("__package__"), function_globals.get("__file__"))


class _SnapshotPickler(cloudpickle.Pickler):
    """A pickler that hashes each object that it visits. The pickle's own bytes are not reproducible.

    Attributes:
        sha256: The hash of the objects visited so far.
        records: The tensors, devices, code objects and globals, which the pickles reference by index.
        torch_modules: The torch modules visited so far.
    """

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, _PICKLE_PROTOCOL)
        self.sha256 = hashlib.sha256()
        self.records: list[Record] = []
        self.torch_modules: list[nn.Module] = []
        # The visit index, the record index and the object, by id. Holding the object prevents the reuse of its id.
        self._visited: dict[int, tuple[int, int | None, Any]] = {}
        self._namespaces: dict[int, _Namespace] = {}
        self._referenced_names: set[str] = set()
        self._pending_members: list[tuple[ModuleType, dict[str, Any]]] = []

    def pop_module_members(self) -> list[_Assignment]:
        """Return the members of the user's Python modules that visited objects name, unless already pickled."""
        assignments = []
        for module, members in self._pending_members:
            names = sorted(self._referenced_names & members.keys())
            if names:
                assignments.append(_Assignment(module, {name: members.pop(name) for name in names}))
        return assignments

    def _update_hash(self, *parts: Any) -> None:
        """Add the `repr` of `parts` to the hash."""
        self.sha256.update(ascii(parts).encode())

    def persistent_id(self, value: Any) -> Any:
        """Hash `value`, without its children. Pickle calls this method for every reference to an object.

        Returns:
            The index of its record, or a list of its type and its elements, or None to pickle it normally.
        """
        value_type = type(value)
        if value_type in _SCALAR_TYPES:
            self._update_hash(value)
            if value_type is str:  # It may be an argument of getattr.
                self._referenced_names.add(value)
            return None
        if value_type in (bytes, bytearray):
            self._update_hash(value_type.__name__, len(value))
            self.sha256.update(value)
            return None
        if value_type in (tuple, set, frozenset):
            # The identity of equal tuples and the order of a set differ between processes.
            self._update_hash(len(value))
            return [value_type, *(value if value_type is tuple else sorted(value, key=repr))]
        if value_type is torch.device:
            self._update_hash("device")
            return self._add_record(DeviceRecord(value.type == "cpu"))

        if id(value) in self._visited:
            visit_index, record_index, _ = self._visited[id(value)]
            self._update_hash("reference", visit_index)
        else:
            record_index = self._visit_object(value)
            self._visited[id(value)] = len(self._visited), record_index, value
        return record_index

    def _add_record(self, record: Record) -> int:
        """Append `record` to `records`, and return its index."""
        self.records.append(record)
        return len(self.records) - 1

    def _visit_object(self, value: Any) -> int | None:
        """Hash `value` on its first visit, and return the index of its record, or None if it needs none."""
        if _is_dense_tensor(value):
            record = TensorRecord.from_tensor(value)
            self._update_hash(record.dtype, record.shape, record.is_parameter)
            self.sha256.update(record.content.data)
            return self._add_record(record)
        if type(value) is CodeType:
            self._update_hash(_describe_constant(value))
            for code in reducers.iter_code_objects(value):
                # A string constant may be an argument of getattr.
                self._referenced_names.update(name for name in (*code.co_names, *code.co_consts) if type(name) is str)
            return self._add_record(CodeRecord(marshal.dumps(value)))
        if type(value) is _Namespace:
            return self._add_record(value.record)
        self._update_hash("object", len(value) if type(value) in (list, dict) else None)
        return None

    def reducer_override(self, value: Any) -> Any:
        """Return the reduction of `value`. An object without one is replaced by an `UncopyableObject`."""
        try:
            return self._reduce_object(value)
        except Exception:  # An unpicklable object may raise any type.
            return reducers.UncopyableObject, (type(value).__name__,)

    def _reduce_object(self, value: Any) -> Any:
        """Return the reduction of `value`, or NotImplemented to pickle it by name."""
        original = reducers.unwrap_compiled(value)
        if original is not value:
            return itemgetter(0), ([original],)
        if isinstance(value, reducers.PARALLEL_WRAPPER_TYPES):
            return reducers.ModuleWrapper, (value.module,)
        if isinstance(value, torch.jit.ScriptModule | Tensor):  # The tensor is not dense, as an FSDP shard is not.
            return reducers.UncopyableObject, (type(value).__name__,)
        if isinstance(value, nn.Module):
            reduction = reducers.reduce_torch_module(value)
            self.torch_modules.append(value)
            return reduction

        library_alias = reducers.find_library_alias(value)
        if library_alias:
            return getattr, library_alias
        if isinstance(value, type | FunctionType):
            return self._reduce_code(value)
        if isinstance(value, CellType):
            return reducers.reduce_cell(value)
        if isinstance(value, ModuleType):
            return self._reduce_python_module(value)
        if hasattr(type(value), "cache_info") and not reducers.is_library_object(value):
            return _create_cached_function, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, dict) and _DIFFUSERS_DEFAULTS_KEY in value:
            return type(value), ({**value, _DIFFUSERS_DEFAULTS_KEY: sorted(value[_DIFFUSERS_DEFAULTS_KEY])},)
        if isinstance(value, TypeVar):  # cloudpickle's reduction contains a random id.
            return TypeVar, (value.__name__,)
        if type(value) in _LOCK_FACTORIES:
            return _LOCK_FACTORIES[type(value)], ()

        reduce_value = self.dispatch_table.get(type(value))
        return reduce_value(value) if reduce_value else value.__reduce_ex__(_PICKLE_PROTOCOL)

    def _reduce_code(self, value: type | FunctionType) -> Any:
        """Reduce a class or a function: by name if a library exports it, and otherwise by value."""
        if reducers.is_library_object(value):
            return NotImplemented
        if isinstance(value, type):
            is_python_class = value.__flags__ & _HEAP_TYPE_FLAG
            return reducers.reduce_class(value) if is_python_class else super().reducer_override(value)
        if is_library_module(reducers.get_globals_name(value)):
            return reducers.reduce_function(value, None)
        return reducers.reduce_function(value, self._get_namespace(value.__globals__))

    def _get_namespace(self, module_globals: dict[str, Any]) -> _Namespace:
        """Return the placeholder that a user's module shares with its functions, whose globals are `module_globals`."""
        return self._namespaces.setdefault(id(module_globals), _Namespace(module_globals))

    def _reduce_python_module(self, module: ModuleType) -> Any:
        """Reduce a library's module by name, and a user's to its namespace, which `pop_module_members` fills."""
        if is_library_module(module.__name__):
            return self.dispatch_table[ModuleType](module)
        members = {name: member for name, member in vars(module).items() if not name.startswith("__")}
        self._pending_members.append((module, members))
        return itemgetter(0), ([self._get_namespace(vars(module))],)


def _create_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    """Return `function` with an empty `lru_cache` that has `parameters`."""
    return lru_cache(**parameters)(function)
