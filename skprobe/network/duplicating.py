"""Duplicate a model with everything that it holds, so that nothing in the duplicate leads back to the original.

The *parts* of a model are its modules, tensors, containers and other plain data. Each part is duplicated, and so is
each function, method or weak reference that refers to one. `copy.deepcopy` cannot do this, because it leaves closures
and weak references as they are, drops the attributes of weights, and fails on a lock or an open file.

torch has no public way to list a module's hooks or to undo `compile`. tests/network/test_private_apis.py watches the
private attributes that are used for those.
"""

import copy
import functools
import io
import random
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from skprobe.network.placement import wraps_tensors

# Whether a copy's weights get memory of their own. "by size" means that they do unless the model is large.
Weights = Literal["copied", "shared", "by size"]

_LARGE_MODEL_BYTES = 2**29  # A larger model may not fit in memory twice.
_SMALL_TENSOR_BYTES = 2**16  # Counters and statistics are smaller than this, and are copied in a model of any size.
_MOST_MEMBERS = 100_000  # An object that holds more values than this is a dataset or the like.
_MOST_LEVELS = 50  # So is one whose values are nested more deeply than this.

_SCALARS = (str, bytes, int, float, bool, type(None))
_CONTAINERS = (OrderedDict, dict, list, tuple, set, deque)
_REFERENCES = (types.FunctionType, types.MethodType, functools.partial, weakref.ref, types.CellType)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_RESOURCES = (type(threading.Lock()), type(threading.RLock()), io.IOBase)


def duplicate_model(model: nn.Module, weights: Weights) -> nn.Module:
    """Return a duplicate of the model, with no `torch.compile` or data-parallel wrapper at any depth."""
    return _Copier(model, weights).copy(model)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any `torch.compile` and data-parallel wrappers, which hide hooks and change names."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


class _Copier:
    """Duplicates the parts of one model, each of them once."""

    def __init__(self, model: nn.Module, weights: Weights) -> None:
        self._parts = _parts_of(model)
        self._copies: dict[int, Any] = {}  # These are listed by the id of their original.
        self._storages: dict[tuple[torch.device, int], torch.UntypedStorage] = {}
        self._buffers = {id(buffer) for buffer in model.buffers()}
        self._copies_weights = weights == "copied"
        if weights == "by size":
            tensors = [part for part in self._parts.values() if isinstance(part, Tensor)]
            self._copies_weights = sum(map(_n_bytes, tensors)) <= _LARGE_MODEL_BYTES

    def copy(self, value: Any) -> Any:
        """Return what stands for `value` in the copy: its duplicate, or the value itself if it is shared."""
        if type(value) in _SCALARS:
            return value
        if id(value) not in self._copies:
            is_copied = id(value) in self._parts or self._refers_to_part(value)
            self._copies[id(value)] = self._duplicate(value) if is_copied else value
        return self._copies[id(value)]

    def _refers_to_part(self, value: object) -> bool:
        """Tell whether a function, a method or another kind of reference leads to a part of the model."""
        seen = set()
        waiting = [value]
        while waiting:
            current = waiting.pop()
            if id(current) in self._parts:
                return True
            if id(current) not in seen and isinstance(current, (*_REFERENCES, tuple)):
                seen.add(id(current))
                waiting.extend(_members(current))
        return False

    def _duplicate(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, Tensor):
            return self._with_attributes(value, self._tensor(value))
        if isinstance(value, np.ndarray):
            return value.copy("K") if value.nbytes <= _SMALL_TENSOR_BYTES else value
        if isinstance(value, _GENERATORS):
            return copy.deepcopy(value)
        if isinstance(value, tuple):
            return self._tuple(value)
        if isinstance(value, _CONTAINERS):
            return self._container(value)
        if isinstance(value, _REFERENCES):
            return self._reference(value)
        if isinstance(value, types.SimpleNamespace):
            return self._with_attributes(value, copy.copy(value))
        return self._with_attributes(value, object.__new__(type(value)))

    def _with_attributes(self, original: object, duplicate: Any) -> Any:
        """Give `duplicate` a copy of each attribute of `original`, without running any code of its class."""
        self._copies[id(original)] = duplicate  # An attribute may lead back to its owner.
        for name, value in list(getattr(original, "__dict__", {}).items()):
            vars(duplicate)[name] = self.copy(value)
        for slot, value in _slots(original):
            slot.__set__(duplicate, self.copy(value))
        return duplicate

    def _module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):  # Its state is in C++, where only its own code can copy it.
            return copy.deepcopy(module)
        if unwrapped(module) is not module:
            return self.copy(unwrapped(module))
        duplicate = self._with_attributes(module, object.__new__(type(module)))
        vars(duplicate).pop("_compiled_call_impl", None)  # `module.compile()` sets this, and it hides hooks.
        return duplicate

    def _tensor(self, tensor: Tensor) -> Tensor:
        """Return a tensor of the same class and values, which needs no gradient."""
        if wraps_tensors(tensor):  # Its values are in its attributes, which are copied next.
            return tensor.detach()
        data = as_plain(tensor)
        is_weight = isinstance(tensor, nn.Parameter) or _n_bytes(tensor) > _SMALL_TENSOR_BYTES
        if self._copies_weights or id(tensor) in self._buffers or not is_weight:
            data = self._in_own_memory(data)
        if type(tensor) is nn.Parameter:
            return nn.Parameter(data, requires_grad=False)
        return data if type(tensor) is Tensor else data.as_subclass(type(tensor))

    def _in_own_memory(self, tensor: Tensor) -> Tensor:
        """Return a clone of a tensor. The clones of tensors that share their memory share theirs too."""
        if not has_plain_memory(tensor) or tensor.untyped_storage().nbytes() > _n_bytes(tensor) + _LARGE_MODEL_BYTES:
            return tensor.clone()
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr())
        if key not in self._storages or self._storages[key].nbytes() != storage.nbytes():
            self._storages[key] = storage.clone()
        return tensor.new_empty(0).set_(self._storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())

    def _tuple(self, original: tuple[object, ...]) -> object:
        members = [self.copy(member) for member in original]
        if all(new is old for new, old in zip(members, original, strict=True)):
            return original
        try:
            return tuple.__new__(type(original), members)
        except TypeError:  # The class is written in C, as that of the result of `torch.max` is.
            return type(original)(members)

    def _container(self, original: Any) -> object:
        """Copy a dict, a list or the like. Only methods of Python's own class run, as a subclass may change others."""
        base: Any = next(kind for kind in _CONTAINERS if isinstance(original, kind))
        duplicate = self._copies[id(original)] = base.__new__(type(original))
        if isinstance(original, dict):
            for key, member in list(base.items(original)):
                base.__setitem__(duplicate, self.copy(key), self.copy(member))
        elif isinstance(original, deque):
            deque.__init__(duplicate, map(self.copy, original), original.maxlen)
        else:
            base.__init__(duplicate, map(self.copy, original))
        if isinstance(original, defaultdict):
            duplicate.default_factory = original.default_factory
        return self._with_attributes(original, duplicate)

    def _reference(self, reference: Any) -> Any:
        if isinstance(reference, weakref.ref):
            return weakref.ref(self.copy(reference()))
        if isinstance(reference, types.MethodType):
            return types.MethodType(self.copy(reference.__func__), self.copy(reference.__self__))
        if isinstance(reference, types.CellType):
            cell = self._copies[id(reference)] = types.CellType()
            cell.cell_contents = self.copy(reference.cell_contents)
            return cell
        if isinstance(reference, functools.partial):
            keywords = {name: self.copy(value) for name, value in reference.keywords.items()}
            duplicate = functools.partial(self.copy(reference.func), *map(self.copy, reference.args), **keywords)
            vars(duplicate).update({name: self.copy(value) for name, value in vars(reference).items()})
            return duplicate
        return self._function(reference)

    def _function(self, function: types.FunctionType) -> Any:
        is_compiled = function.__globals__.get("__name__", "").startswith("torch._dynamo.")
        if is_compiled and "__wrapped__" in vars(function):
            return self.copy(vars(function)["__wrapped__"])
        used = _globals_used(function)
        replaced = {name: self.copy(value) for name, value in used.items() if self._refers_to_part(value)}
        scope = function.__globals__ | replaced if replaced else function.__globals__
        closure = tuple(map(self.copy, function.__closure__ or ()))
        duplicate = types.FunctionType(function.__code__, scope, function.__name__, None, closure)
        self._copies[id(function)] = duplicate
        duplicate.__qualname__ = function.__qualname__
        duplicate.__defaults__ = self.copy(function.__defaults__)
        duplicate.__kwdefaults__ = {name: self.copy(value) for name, value in (function.__kwdefaults__ or {}).items()}
        vars(duplicate).update({name: self.copy(value) for name, value in vars(function).items()})
        return duplicate


def _parts_of(model: nn.Module) -> dict[int, object]:
    """Return the modules, tensors, containers and other objects that a model holds, by their ids."""
    parts: dict[int, object] = {}
    seen: set[int] = set()
    waiting: list[object] = [model]
    while waiting:
        value = waiting.pop()
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, nn.Module):
            # What the user's hooks record must reach the user, so only the tables that list them are parts.
            for hooks in (value._forward_hooks, value._forward_pre_hooks):
                parts[id(hooks)] = hooks
                seen.add(id(hooks))
        if isinstance(value, types.MethodType | functools.partial | tuple):
            waiting.extend(_members(value))
        elif isinstance(value, (np.ndarray, *_GENERATORS)):
            parts[id(value)] = value
        elif isinstance(value, (nn.Module, Tensor, *_CONTAINERS)) or _is_state(value, seen):
            parts[id(value)] = value
            waiting.extend(_members(value))
    return parts


def _is_state(value: object, known: set[int]) -> bool:
    """Tell whether an object is plain data, and not a service that holds a lock, a file or very many values.

    The search does not enter modules and tensors, nor the objects whose ids are `known`.
    """
    if not _is_plain_object(value):
        return False
    seen = {id(value)}
    level = [value]
    n_members = 0
    for _ in range(_MOST_LEVELS):
        members = [member for holder in level for member in _members(holder)]
        n_members += len(members)
        if n_members > _MOST_MEMBERS:
            return False
        level = []
        for member in members:
            if type(member) in _SCALARS or id(member) in seen or id(member) in known:
                continue
            seen.add(id(member))
            if isinstance(member, _RESOURCES) or hasattr(type(member), "__del__"):
                return False
            if isinstance(member, _CONTAINERS) or _is_plain_object(member):
                level.append(member)
        if not level:
            return True
    return False


def _is_plain_object(value: object) -> bool:
    """Tell whether an object is no more than its attributes. One with none may be a marker that is known by its id."""
    if isinstance(value, types.SimpleNamespace):
        return True
    if isinstance(value, nn.Module | Enum) or hasattr(type(value), "__deepcopy__"):
        return False
    if hasattr(type(value), "__del__") or not _is_written_in_python(type(value)):
        return False
    return bool(getattr(value, "__dict__", None) or _slots(value))


def _is_written_in_python(cls: type) -> bool:
    try:
        object.__new__(cls)
    except TypeError:  # The class, or one of its bases, keeps state in C.
        return False
    return True


def _members(value: Any) -> Iterable[object]:
    """Return the objects that `value` refers to directly."""
    attributes = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, dict):
        return [*dict.keys(value), *dict.values(value), *attributes]
    if isinstance(value, _CONTAINERS):
        return [*value, *attributes]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.CellType):
        with suppress(ValueError):  # The variable has no value yet.
            return [value.cell_contents]
        return []
    if isinstance(value, types.FunctionType):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*(value.__closure__ or ()), *defaults, *_globals_used(value).values()]
    return [*attributes, *(member for _, member in _slots(value))]


def _globals_used(function: types.FunctionType) -> dict[str, object]:
    """Return the modules and methods that a function reads from global variables, as one in a notebook may."""
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: value for name, value in named.items() if isinstance(value, nn.Module | types.MethodType)}


def _slots(value: object) -> list[tuple[types.MemberDescriptorType, object]]:
    """Return each of an object's `__slots__` that is filled, with its value."""
    filled = []
    for cls in type(value).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for slot in vars(cls).values():
            if isinstance(slot, types.MemberDescriptorType):
                with suppress(AttributeError):
                    filled.append((slot, slot.__get__(value)))
    return filled


def _n_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def as_plain(tensor: Tensor) -> Tensor:
    """Return a tensor of torch's own class that shares the memory of this one, and needs no gradient."""
    if type(tensor) not in (Tensor, nn.Parameter):
        tensor = Tensor.as_subclass(tensor, Tensor)
    return tensor.detach()


def has_plain_memory(tensor: Tensor) -> bool:
    """Tell whether a tensor's values lie in one block of memory, as its strides describe them."""
    if wraps_tensors(tensor) or nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return False
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.device.type in ("cpu", "cuda", "mps") and not is_special
