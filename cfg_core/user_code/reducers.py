"""Pickle reducers that copy the caller's functions, classes and torch modules by value.

cloudpickle's reducers do not suit a snapshot. They pickle importable user code by name, their output differs between
processes, and loading a class in the process that pickled it overwrites the methods of the original.
"""

import dis
import enum
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from importlib import import_module
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    new_class,
)
from typing import Any, NoReturn

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from cfg_core.errors import InputError
from cfg_core.user_code.modules import is_library_module

Reduction = tuple[Any, ...]  # The return value of `__reduce__`.

PARALLEL_WRAPPER_TYPES = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
# These members must be in the namespace from which a class is created.
_CLASS_CREATION_MEMBERS = ("__module__", "__slots__", "__orig_bases__")
# Python generates or caches these members, or they do not affect the instances of an existing class.
_IGNORED_CLASS_MEMBERS = (
    *("__dict__", "__weakref__", "_abc_impl", "__slotnames__", "__annotations__", "__doc__"),
    *("__firstlineno__", "__annotate_func__", "__annotations_cache__", "__init_subclass__"),
    "_backward_cls",  # The metaclass of an autograd function generates it, with the value of a global counter.
)


class ModuleWrapper(nn.Module):
    """The replacement of a data-parallel wrapper. It has the same attribute `module`, and needs no process group."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """Call the wrapped module."""
        return self.module(*arguments, **keywords)


class UncopyableObject:
    """The replacement of an object that cannot be copied, such as a socket. Any use of it raises `InputError`."""

    _type_name: str

    def __init__(self, type_name: str) -> None:
        vars(self)["_type_name"] = type_name

    def _raise_error(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Raise the `InputError` that names the original's type."""
        raise InputError(
            f"A live module or function uses an object of type {self._type_name}, which cannot be copied. Create that "
            "object inside the function, or put the code in a file and reference it as 'file.py:name'."
        )

    __getattr__ = __setattr__ = __call__ = __bool__ = __len__ = __iter__ = __next__ = _raise_error
    __getitem__ = __setitem__ = __enter__ = __exit__ = _raise_error


def unwrap_compiled(value: Any) -> Any:
    """Return the module or function that `torch.compile` wrapped in `value`, or else `value` itself."""
    if isinstance(value, nn.Module) and type(value).__name__ == "OptimizedModule":
        return unwrap_compiled(next(value.children()))
    is_dynamo_function = isinstance(value, FunctionType) and get_globals_name(value).startswith("torch._dynamo.")
    if is_dynamo_function and hasattr(value, "__wrapped__"):
        return unwrap_compiled(value.__wrapped__)
    return value


def get_globals_name(function: FunctionType) -> str:
    """Return the name of the module that defines `function`. Unlike `__module__`, a decorator does not change it."""
    return str(function.__globals__.get("__name__"))


def is_library_object(value: Any) -> bool:
    """Return True if `value`, a class or a function, can be imported by its name from an installed package."""
    module_name = getattr(value, "__module__", None) or ""
    if not is_library_module(module_name):
        return False
    try:
        return reduce(getattr, value.__qualname__.split("."), sys.modules[module_name]) is value
    except (AttributeError, KeyError):
        return False


def find_library_alias(value: Any) -> tuple[ModuleType, str] | None:
    """Return the installed module and the name under which it exports the class or bound method `value`, or None.

    `random.random` is such a method. A copy of it would hash the global random state, and would ignore `random.seed`.
    torch's `SDPBackend` is such a class, which is not exported under its `__qualname__`.
    """
    if isinstance(value, MethodType | BuiltinMethodType) and not isinstance(value.__self__, ModuleType):
        module_name = type(value.__self__).__module__
    elif isinstance(value, type) and not is_library_object(value):
        module_name = value.__module__
    else:
        return None

    if module_name not in sys.modules or not is_library_module(module_name):
        return None
    module = sys.modules[module_name]
    return next(((module, name) for name, member in vars(module).items() if member is value), None)


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of all functions, classes and comprehensions that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def _find_globals(function: FunctionType) -> dict[str, Any]:
    """Return the globals that `function` reads, by name. A global that shares a name with an attribute is not one."""
    names: set[str] = set()
    for code in iter_code_objects(function.__code__):
        loads = [item for item in dis.get_instructions(code) if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        names.update(instruction.argval for instruction in loads)
    names -= {"__name__", "__package__", "__file__", "__builtins__"}
    return {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}


def reduce_function(function: FunctionType, namespace: Any) -> Reduction:
    """Reduce `function` by value.

    Args:
        function: A user's function, or a library's that cannot be imported, such as the result of a decorator.
        namespace: An object that is restored as the module of a user's function, to which the globals that it reads
            are added. None selects the globals of the library's module.
    """
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES} | vars(function)
    function_globals = {} if namespace is None else _find_globals(function)
    arguments = (function.__code__, namespace or get_globals_name(function), function.__closure__)
    return _create_function, arguments, (attributes, function_globals), None, None, _set_function_state


def _create_function(code: CodeType, namespace: ModuleType | str, closure: Any) -> FunctionType:
    """Return a function with the globals of the module `namespace`, or of the module that it names."""
    module = import_module(namespace) if isinstance(namespace, str) else namespace
    return FunctionType(code, vars(module), closure=closure)


def _set_function_state(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    """Set the attributes of `function`, and add the globals that it reads."""
    attributes, function_globals = state
    set_attributes(function, attributes)
    function.__globals__.update(function_globals)


def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    """Set each of `attributes` on `target`."""
    for name, value in attributes.items():
        setattr(target, name, value)


def reduce_cell(cell: CellType) -> Reduction:
    """Reduce a closure's cell. Its content is set after its creation, since it may refer to the closure itself."""
    attributes = {}
    with suppress(ValueError):  # The variable is unbound.
        attributes["cell_contents"] = cell.cell_contents
    return CellType, (), attributes, None, None, set_attributes


def reduce_class(cls: type) -> Reduction:
    """Reduce `cls` by value, to a new class with copies of all its members."""
    namespace: dict[str, Any] = {"__qualname__": cls.__qualname__}
    members = {}
    for name, member in vars(cls).items():
        if name in _CLASS_CREATION_MEMBERS:
            namespace[name] = member
        elif name not in _IGNORED_CLASS_MEMBERS and not isinstance(member, MemberDescriptorType):
            members[name] = member

    if isinstance(cls, enum.EnumType):  # Its metaclass builds the enumeration's members and its own tables.
        enumeration: Any = cls
        namespace |= {name: member.value for name, member in enumeration.__members__.items()}
        method_types = (FunctionType, property, classmethod)
        members = {name: member for name, member in members.items() if isinstance(member, method_types)}
    return _create_class, (type(cls), cls.__name__, cls.__bases__, namespace), members, None, None, set_attributes


def _create_class(metaclass: type, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    """Return a new class, as a class statement whose body defines `namespace` would."""
    return new_class(name, bases, {"metaclass": metaclass}, lambda body: body.update(namespace))


def reduce_torch_module(module: nn.Module) -> Reduction:
    """Reduce `module` without its training mode, and without the ids of its hooks, which differ between processes."""
    # The `__getstate__` of a parametrized module raises an error, because its class cannot be pickled by name.
    state = dict(nn.Module.__getstate__(module) if is_parametrized(module) else module.__getstate__())
    state["training"] = False

    new_hook_ids: dict[int, int] = {}
    for name in vars(nn.Module()):
        hooks = state.get(name)
        if "hook" in name and isinstance(hooks, dict):
            state[name] = type(hooks)()
            for hook_id, hook in hooks.items():
                # Negative ids cannot collide with those of hooks that are registered on the copy.
                state[name][new_hook_ids.setdefault(hook_id, -1 - len(new_hook_ids))] = hook
    return _create_instance, (type(module),), state


def _create_instance(cls: type[nn.Module]) -> nn.Module:
    """Return an instance of `cls` that is not initialised."""
    return object.__new__(cls)
