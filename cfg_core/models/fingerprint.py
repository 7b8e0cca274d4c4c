"""Hashing the tensors and values that a user's callable holds. Its source code is hashed by `UserCode`."""

import builtins
import inspect
import os
import re
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from cfg_core.utils.hashing import compute_content_hash
from cfg_core.utils.matmul import use_matmul_precision

_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, np.generic, range)
_LIBRARY_PATH_PREFIXES = (
    "<",  # frozen and generated code
    *(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parent.parent) + os.sep,
)
_BUILTIN_LAYER_MODULES = ("torch.nn.", "cfg_core.models.networks.")
_MODULE_INTERNAL_ATTRIBUTES = set(vars(nn.Module())) | {"_compiled_call_impl"}
_EXTERNAL_READ_PATTERN = re.compile(
    r"(^|_)(open|load|loadtxt|read|readlines?|from_?file|pretrained|memmap|environ|getenv)(_|$)"
)


@contextmanager
def use_deterministic_mode() -> Iterator[None]:
    """Make the block's CPU results bitwise reproducible: one thread, the highest matmul precision and seed 0.

    The thread count, the precision and the random state are restored on exit.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1), use_matmul_precision("highest"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(thread_count)


def compute_fingerprint(
    network: Any, compute_test_outputs: Callable[[], Tensor], package: str = "", factory_arguments: Iterable[Any] = ()
) -> str:
    """Return a digest of the weights and other values that `network` holds. It does not cover source code.

    A module that its `state_dict` fully describes is hashed by those tensors alone. Any other callable is hashed by all
    values that it can reach, including the names of their classes, functions and instance attributes.

    Args:
        network: A module or any other callable.
        compute_test_outputs: Returns the outputs of `network` on fixed inputs. It is called only if `network` holds
            an object that cannot be inspected, or may read files when it is called.
        package: The top-level package of the user's code, which is traversed even if it is installed.
        factory_arguments: Values that `network` was built from, and that the caller hashes separately.
    """
    graph = _ObjectGraph(network, package, factory_arguments)
    if not graph.is_complete:
        test_outputs = compute_test_outputs()
        # The call may have loaded weights lazily, so the graph is traversed again.
        graph = _ObjectGraph(network, package, factory_arguments)
        return _hash_values([test_outputs, *graph.values])
    if graph.state and not graph.has_extra_state:
        return compute_content_hash(map(_tensor_to_bytes, graph.state))
    return _hash_values(graph.values)


def compute_full_fingerprint(network: Any) -> str:
    """Return a digest of `network` that also distinguishes modules with equal weights but different layers.

    It hashes every reachable value and class name. Unlike `compute_fingerprint`, it never calls `network`, so it omits
    any state that cannot be inspected.
    """
    return _hash_values(_ObjectGraph(network, "", ()).values)


def find_modules(network: Any, package: str = "") -> list[nn.Module]:
    """Return every module that the callable `network` can reach. `package` is as in `compute_fingerprint`."""
    graph = _ObjectGraph(network, package, ())
    return [value for _, value in graph.visited.values() if isinstance(value, nn.Module)]


def _tensor_to_bytes(tensor: Tensor) -> bytes:
    """Return the raw bytes of the elements of `tensor` in row-major order, without its dtype or shape."""
    return tensor.detach().cpu().resolve_conj().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def _hash_values(values: Iterable[Any]) -> str:
    """Return an order-dependent digest of `values`, which are tensors, arrays or values with a stable `repr`."""

    def encode_value(value: Any) -> bytes:
        """Return the dtype, shape and bytes of a tensor or array, or else the NUL-terminated `repr` of `value`."""
        if isinstance(value, Tensor):
            return f"{value.dtype}{tuple(value.shape)}".encode() + _tensor_to_bytes(value)
        if isinstance(value, np.ndarray):
            return f"{value.dtype}{value.shape}".encode() + value.tobytes()
        return repr(value.item() if isinstance(value, np.generic) else value).encode() + b"\0"

    return compute_content_hash(map(encode_value, values))


def _collect_referenced_names(code: CodeType) -> set[str]:
    """Return the names of the globals and attributes that `code` and its nested functions may use."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _collect_referenced_names(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # It may be an argument of getattr.
            names.add(constant)
    return names


def _is_path_or_device(value: Any) -> bool:
    """Return True for a path object, an absolute path string or a device, which fingerprints must ignore.

    They do not affect outputs, and may differ between runs.
    """
    return isinstance(value, os.PathLike | torch.device) or (isinstance(value, str) and value.startswith(os.sep))


def _is_architecture_attribute(layer: nn.Module, name: str, value: Any) -> bool:
    """Return True if the attribute `name` of a torch or cfg-core `layer` does not count as state beyond its weights.

    Such a `value` is assumed, not verified, to follow from the source code and the weights. It is a scalar, a memory
    format, a C function, a list or tuple of those, or a function of `torch.nn.functional`. A single float must equal
    its constructor default, unless it is `p`, `dropout` or `momentum`, which apply only in training.
    """
    if isinstance(value, float) and name not in ("p", "dropout", "momentum"):  # These apply only in training.
        parameter = inspect.signature(type(layer).__init__).parameters.get(name)
        return parameter is not None and parameter.default == value
    if isinstance(value, FunctionType):
        return value.__module__ == "torch.nn.functional"
    children = value if isinstance(value, tuple | list) else [value]
    return all(isinstance(child, (*_SCALAR_TYPES, BuiltinFunctionType, torch.memory_format)) for child in children)


class _ObjectGraph:
    """Every tensor, array and scalar that a callable can reach, collected depth first in a deterministic order.

    Objects are traversed as pickle would traverse them. User functions are traversed through their closures, their
    defaults and the globals that they reference. Library code contributes only its name. Each `_visit` method records
    one object in `values` and returns its children.

    Attributes:
        values: The values to hash.
        state: The values of the callable's `state_dict`, if it is a module.
        is_complete: Whether every object could be inspected, and no code appears to read files when it is called.
        has_extra_state: Whether a value was reached that `state` does not determine.
        visited: The traversal index and the object, by `id`. Holding the object prevents its `id` from being reused.
    """

    def __init__(self, network: Any, package: str, factory_arguments: Iterable[Any]) -> None:
        self.values: list[Any] = []
        self.state = list(network.state_dict(keep_vars=True).values()) if isinstance(network, nn.Module) else []
        self.is_complete = True
        self.has_extra_state = False
        self.visited: dict[int, tuple[int, Any]] = {}
        self._package = package
        self._factory_arguments = list(factory_arguments)
        self._state_tensor_ids = {id(tensor) for tensor in self.state}
        self._referenced_names = {"forward"}
        self._namespaces: list[dict[str, Any]] = []  # The unvisited entries of the user's classes and modules.

        stack = [network]
        while stack:
            children = self._visit(stack.pop())
            stack.extend(reversed(children))
            if not stack:
                stack = self._pop_referenced_entries()
        self.has_extra_state |= not all(isinstance(tensor, Tensor) for tensor in self.state)

    def _pop_referenced_entries(self) -> list[Any]:
        """Return the next members of the user's classes and Python modules to visit, and remove them from the queue.

        They are the members whose names visited code references, and the special methods other than `__init__`.
        """
        entries = []
        for namespace in self._namespaces:
            for name in sorted(namespace):
                is_special_method = name.startswith("__") and name != "__init__" and inspect.isfunction(namespace[name])
                if is_special_method or (name in self._referenced_names and not name.startswith("__")):
                    entries.append(namespace.pop(name))
        return entries

    def _is_user_code(self, module_name: str | None, file: str | None) -> bool:
        """Return True if the module `module_name` is in the user's package, or `file` is outside all libraries.

        The libraries are the standard library, installed packages and cfg-core. A `file` of None counts as a library.
        """
        if self._package and (module_name or "").partition(".")[0] == self._package:
            return True
        return not (file is None or file.startswith(_LIBRARY_PATH_PREFIXES) or "-packages/" in file)

    def _record_value(self, value: Any) -> list[Any]:
        """Append the leaf `value` to `values`, and return an empty list, since a leaf has no children.

        It sets `has_extra_state` unless `value` is None, a tensor of `state` or an argument of the factory.
        """
        self.values.append(value)
        if value is not None and id(value) not in self._state_tensor_ids and not self._is_factory_argument(value):
            self.has_extra_state = True
        return []

    def _is_factory_argument(self, value: Any) -> bool:
        """Return True if `value` is an int or tuple that equals an argument from which the callable was built."""
        if not isinstance(value, int | tuple):
            return False
        return any(type(value) is type(argument) and value == argument for argument in self._factory_arguments)

    def _visit(self, value: Any) -> list[Any]:
        """Record `value` and return its children. Paths and devices are skipped.

        An object that was already visited is recorded by its traversal index, and has no children.
        """
        if _is_path_or_device(value):
            return []
        if isinstance(value, _SCALAR_TYPES):
            return self._record_value(value)
        if type(value) in (tuple, list) and all(type(child) in (int, float) for child in value):
            return self._record_value(tuple(value))
        if id(value) in self.visited:
            self.values.append(self.visited[id(value)][0])
            return []
        self.visited[id(value)] = len(self.visited), value
        if isinstance(value, Tensor):
            return self._visit_tensor(value)
        if isinstance(value, np.ndarray):
            return [value.tolist()] if value.dtype.hasobject else self._record_value(value)
        if isinstance(value, type | ModuleType | FunctionType):
            return self._visit_code(value)
        if isinstance(value, nn.Module):
            return self._visit_module(value)
        return self._visit_object(value)

    def _visit_tensor(self, tensor: Tensor) -> list[Any]:
        """Record a dense `tensor`, or return the dense parts of a quantized or sparse one as its children.

        A meta tensor has no values, so it clears `is_complete`.
        """
        if tensor.is_meta:
            self.is_complete = False
            return []
        if tensor.is_quantized:
            return [tensor.dequantize()]
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse().coalesce()
            return [sparse.indices(), sparse.values()]
        return self._record_value(tensor)

    def _visit_module(self, module: nn.Module) -> list[Any]:
        """Record the attribute names of `module`, and return its class, tensors, submodules, hooks and attributes.

        A built-in layer's architecture attributes, such as sizes, are recorded instead of returned. Any other callable
        attribute sets `has_extra_state`. A compiled module is replaced by the original.
        """
        if "_orig_mod" in module._modules:  # The other attributes are internals of torch.compile.
            return [module._orig_mod]
        children: list[Any] = [type(module), *module._parameters.values(), *module._buffers.values()]
        children += module._modules.values()
        children += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        for name, value in sorted(vars(module).items()):
            if name in _MODULE_INTERNAL_ATTRIBUTES:
                continue
            self.values.append(name)
            is_builtin_layer = type(module).__module__.startswith(_BUILTIN_LAYER_MODULES)
            if is_builtin_layer and _is_architecture_attribute(module, name, value):
                self.values.append(getattr(value, "__name__", value))
            else:
                self.has_extra_state |= callable(value)
                children.append(value)
        return children

    def _visit_code(self, code: type | ModuleType | FunctionType) -> list[Any]:
        """Record the name of a class, Python module or function, and return its children.

        The members of a user's class or module are queued for `_pop_referenced_entries`, and such a class returns its
        bases. A library's class or module has no children. A function is passed to `_visit_function`.
        """
        if isinstance(code, FunctionType):
            return self._visit_function(code)
        self.values.append(getattr(code, "__qualname__", code.__name__))
        module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__, builtins)
        module_globals = vars(module)
        # A namespace package has `__path__` but no `__file__`.
        files = [module_globals.get("__file__"), *module_globals.get("__path__", ())]
        if isinstance(code, type):  # The class's module may have been replaced in `sys.modules`.
            files += [method.__code__.co_filename for method in vars(code).values() if inspect.isfunction(method)]
        if not any(self._is_user_code(module_globals["__name__"], file) for file in files):
            return []
        self._namespaces.append(dict(vars(code)))
        return list(code.__bases__) if isinstance(code, type) else []

    def _visit_function(self, function: FunctionType) -> list[Any]:
        """Record the name of `function` and return its closure values, or return the function that a library wraps.

        For user code, also record its line number and the names that it references, and return its defaults, attributes
        and referenced globals. A name that suggests reading a file or the environment clears `is_complete`.
        """
        code = function.__code__
        is_user_code = self._is_user_code(function.__globals__.get("__name__"), code.co_filename)
        if not is_user_code and hasattr(function, "__wrapped__"):
            return [function.__wrapped__]
        self.values.append(code.co_qualname)
        self.is_complete &= is_user_code or not _EXTERNAL_READ_PATTERN.search(code.co_name)
        children = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()] if is_user_code else []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The closure variable is unbound.
                children.append(cell.cell_contents)
        if is_user_code:
            names = _collect_referenced_names(code)
            self.values.append(code.co_firstlineno)  # The line distinguishes lambdas, which share a name.
            self.is_complete &= not any(map(_EXTERNAL_READ_PATTERN.search, names))
            self._referenced_names |= names
            children += vars(function).values()
            children += [function.__globals__[name] for name in sorted(names & function.__globals__.keys())]
        return children

    def _visit_object(self, value: Any) -> list[Any]:
        """Record the type name of `value`, and return its children in a deterministic order.

        They are a container's elements, the target of a method, descriptor or weak reference, or else its pickled
        state.
        """
        self.values.append(type(value).__qualname__)
        if type(value) in (list, tuple):
            self.values.append(len(value))
            return list(value)
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if type(value) is dict:
            children = []
            for key in sorted(value, key=repr):
                children += [key, value[key]]
            return children
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, weakref.ref):
            return [value()]
        if hasattr(type(value), "cache_info") or isinstance(value, staticmethod | classmethod):
            return [value.__wrapped__]
        return self._visit_reduced_object(value)

    def _visit_reduced_object(self, value: Any) -> list[Any]:
        """Return the children that pickle would serialize, or mark the graph incomplete if it cannot."""
        if isinstance(value, BuiltinFunctionType | np.ufunc):
            self.values.append(value.__name__)
            owner = getattr(value, "__self__", None)
            return [] if isinstance(owner, ModuleType) else [owner]
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # An unpicklable object may raise any type.
            self.is_complete = False
            return [type(value), getattr(value, "__dict__", None)]
        if isinstance(reduced, str):
            return [reduced]
        return [type(value), *(list(child) if isinstance(child, Iterator) else child for child in reduced[1:])]
