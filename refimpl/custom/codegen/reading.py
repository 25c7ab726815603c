"""From ExecuTorch's YAML to a table of ops."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any

from refimpl.custom.codegen.table import Entry, Kernel, Requirement, default_entry
from refimpl.errors import LoadError, needs_extra
from refimpl.files import blaming, naming
from refimpl.schemas.c_interface import RESERVED
from refimpl.schemas.parser import parse_schema
from refimpl.schemas.schema import Schema
from refimpl.schemas.values import SCALAR_TYPES

with needs_extra("codegen", "reading YAML"):
    import yaml

#: The `dispatch` keys whose kernel runs on dense CPU tensors, the most specific first.
CPU_KEYS = (
    "CPU",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)
_DEVICES = ("CPU", "CUDA", "HIP", "XLA", "MTIA", "MPS", "IPU", "XPU", "HPU", "VE", "Lazy", "Meta")
_PRIVATE_DEVICES = ("PrivateUse1", "PrivateUse2", "PrivateUse3")
_FUNCTIONALITIES = ("", "Quantized", "Sparse", "SparseCsr", "NestedTensor", "Autograd", "Autocast")

DISPATCH_KEYS = {
    *CPU_KEYS,
    *(prefix + device for prefix in _FUNCTIONALITIES for device in _DEVICES + _PRIVATE_DEVICES),
    *filter(None, _FUNCTIONALITIES),
    *("CompositeImplicitAutogradNestedTensor", "MkldnnCPU", "ZeroTensor"),
    *("FPGA", "MAIA", "Metal", "Vulkan"),
}


_CPP_NAME = re.compile(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*", re.ASCII)
_DTYPES = [word for word, _ in SCALAR_TYPES.values()]
_KEYS = ("func", "op", "variants", "dispatch", "kernels", "type_alias", "dim_order_alias")
#: What PyTorch's own file says of an op that has no bearing on its kernels here.
_IGNORED_KEYS = {"tags", "device_check", "device_guard", "python_module"}
_IGNORED_KEYS |= {"structured", "structured_inherits", "precomputed"}
#: These ask PyTorch's own generator to derive a kernel.
_DERIVING_KEYS = ("autogen", "structured_delegate")


class _Mapping(dict[Any, Any]):
    line = 0


class _Loader(yaml.SafeLoader):
    """Notes where each mapping is, and refuses a repeated key, which would hide the earlier one."""

    def located_mapping(self, node: Any) -> _Mapping:
        keys = [key.value for key, _ in node.value]
        for at, (key, _) in enumerate(node.value):
            if key.value in keys[:at]:
                raise LoadError(f"line {key.start_mark.line + 1}: {key.value!r} is given twice")
        mapping = _Mapping(self.construct_mapping(node, deep=True))
        mapping.line = node.start_mark.line + 1
        return mapping


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.located_mapping)


def read_table(path: str | os.PathLike[str], known: Mapping[str, Schema] = {}) -> list[Entry]:
    """An `op:` entry takes its schema from `known`, or else from PyTorch's own ops."""
    entries: dict[str, Entry] = {}
    with blaming(path):
        for item in _items(Path(path).read_bytes()):
            with naming(f"line {item.line}"):
                entry = _entry(item, known)
                if entries.setdefault(entry.schema.name, entry) is not entry:
                    raise LoadError(f"{entry.schema.name} is given twice")
    return list(entries.values())


def _items(data: bytes) -> list[_Mapping]:
    if not data.strip():
        raise LoadError("the file is empty")
    try:
        items = yaml.load(data, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        if "\N{NO-BREAK SPACE}".encode() in data:  # as in text that is pasted from a web page
            cause += ". The file holds a no-break space, which YAML does not take for a space"
        raise LoadError(f"line {mark.line + 1}: {cause}" if mark else cause) from None
    if not isinstance(items, list | None) or not all(type(it) is _Mapping for it in items or ()):
        raise LoadError("expected a list of ops, each starting with '- func:' or '- op:'")
    return items or []


def _entry(item: _Mapping, known: Mapping[str, Schema]) -> Entry:
    for key in item:
        _require_one_of(key, {*_KEYS, *_IGNORED_KEYS, *_DERIVING_KEYS}, "key", listed=_KEYS)
    entry, dispatch = _declared(item, known), _dispatch(item)
    cpu_kernel = next((dispatch[key] for key in CPU_KEYS if key in dispatch), None)
    kernels = entry.kernels
    if "kernels" in item or "dispatch" in item:
        kernels = _kernels(item, entry.schema, cpu_kernel)
    omissions = [
        f"{name} is not registered for {key}, since only one CPU kernel is"
        for key, name in dispatch.items()
        if key not in CPU_KEYS or name != cpu_kernel
    ]
    omissions += [f"'{key}' derives no kernel here" for key in _DERIVING_KEYS if key in item]
    if "function" not in _variants(item):
        kernels = ()
        omissions = ["it is only a method, and only PyTorch itself can add one to its tensors"]
    return replace(entry, kernels=kernels, omissions=tuple(omissions))


def _declared(item: _Mapping, known: Mapping[str, Schema]) -> Entry:
    if ("func" in item) == ("op" in item):
        raise LoadError("an entry needs either 'func' or 'op'")
    if "func" in item:
        schema = parse_schema(_field(item, "func", str))
        return default_entry(replace(schema, namespace=schema.namespace or "aten"))
    name = _field(item, "op", str).strip()
    name = name if "::" in name else f"aten::{name}"
    entry = default_entry(known.get(name) or _aten_schema(name))
    return replace(entry, is_predefined=name not in known)


def _variants(item: _Mapping) -> list[str]:
    variants = [word.strip() for word in _field(item, "variants", str, "function").split(",")]
    for variant in variants:
        _require_one_of(variant, ("function", "method"), "variant")
    return variants


def _dispatch(item: _Mapping) -> dict[str, str]:
    """The kernel of each dispatch key."""
    kernels = {}
    for keys, name in (_field(item, "dispatch", dict) if "dispatch" in item else {}).items():
        for key in map(str.strip, str(keys).split(",")):
            _require_one_of(key, DISPATCH_KEYS, "dispatch key", listed=("CPU", "CUDA", "Meta"))
            if key in kernels:
                raise LoadError(f"the dispatch key {key} is given twice")
            kernels[key] = _kernel_name(name)
    return kernels


def _kernels(item: _Mapping, schema: Schema, cpu_kernel: str | None) -> tuple[Kernel, ...]:
    """The most demanding first. That of `dispatch` takes the calls that the others do not."""
    names = {frozenset[Requirement](): cpu_kernel} if cpu_kernel else {}
    for given in _field(item, "kernels", list) if "kernels" in item else ():
        if not isinstance(given, dict):
            raise LoadError("each of 'kernels' has an 'arg_meta' and a 'kernel_name'")
        for key in given:
            _require_one_of(key, ("arg_meta", "kernel_name"), "key of a kernel")
        name = _kernel_name(_field(given, "kernel_name", str))
        for requirements in _requirements(_field(given, "arg_meta", dict, {}), item, schema):
            if names.setdefault(requirements, name) != name:
                raise LoadError(f"{names[requirements]} and {name} are for the same tensors")
    kernels = (Kernel(name, requirements) for requirements, name in names.items())
    return tuple(sorted(kernels, key=lambda kernel: -len(kernel.requirements)))


def _requirements(
    arg_meta: Mapping[str, Any], item: _Mapping, schema: Schema
) -> Iterator[frozenset[Requirement]]:
    """One set for each choice from the aliases. An alias means the same wherever it is used."""
    tensors = [parameter.name for parameter in schema.arguments if parameter.is_tensor]
    for name, pair in arg_meta.items():
        if name not in tensors:
            raise LoadError(f"arg_meta names {name!r}, but the tensors are {', '.join(tensors)}")
        if not isinstance(pair, list) or [type(it) for it in pair] != [str, str]:
            raise LoadError(f"the arg_meta of {name} must be [type alias, dim order alias]")
    dtypes = {alias: _dtypes(item, alias) for alias, _ in arg_meta.values()}
    orders = {alias: _dim_orders(item, alias) for _, alias in arg_meta.values()}
    for dtype, order in product(_choices(dtypes), _choices(orders)):
        yield frozenset(Requirement(name, dtype[a], order[b]) for name, (a, b) in arg_meta.items())


def _choices(options: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(options, choice, strict=True)) for choice in product(*options.values())]


def _dtypes(item: _Mapping, alias: str) -> list[str]:
    dtypes = _field(_field(item, "type_alias", dict, {}), alias, list)
    if not dtypes or any(dtype not in _DTYPES for dtype in dtypes):
        raise LoadError(f"type alias {alias} is {dtypes}, but dtypes are {', '.join(_DTYPES)}")
    return dtypes


def _dim_orders(item: _Mapping, alias: str) -> list[tuple[int, ...]]:
    given = _field(_field(item, "dim_order_alias", dict, {}), alias, list)
    orders = given if given and all(isinstance(it, list) for it in given) else [given]
    for order in orders:
        if any(type(axis) is not int for axis in order) or sorted(order) != list(range(len(order))):
            raise LoadError(f"dim order alias {alias} has {order}, which is not an order of axes")
    return list(map(tuple, orders))


def _kernel_name(name: Any) -> str:
    """As in PyTorch's own generator, a kernel is in the namespace `native` within the one given."""
    if not isinstance(name, str) or not _CPP_NAME.fullmatch(name) or RESERVED & {*name.split("::")}:
        raise LoadError(f"{name!r} is not the name of a C++ function")
    namespace, _, function = name.rpartition("::")
    return f"{namespace or 'at'}::native::{function}"


def _require_one_of(
    word: Any, choices: Collection[str], what: str, listed: Collection[str] = ()
) -> None:
    """`listed` are the choices to mention, if there are many."""
    if word in choices:
        return
    by_lower_case = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(str(word).lower(), by_lower_case, 1):
        raise LoadError(f"unknown {what} {word!r}. Did you mean {by_lower_case[close[0]]!r}?")
    raise LoadError(f"unknown {what} {word!r}. Use one such as {', '.join(listed or choices)}")


def _field(mapping: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = default if mapping.get(key) is None else mapping[key]
    if not isinstance(value, kind):
        words: dict[type, str] = {str: "text", list: "a list", dict: "a mapping"}
        raise LoadError(
            f"{key!r} must be {words[kind]}, not {'missing' if value is None else repr(value)}"
        )
    return value


def _aten_schema(name: str) -> Schema:
    text = _aten_schemas().get(name) if name.startswith("aten::") else None
    if text is None:
        raise LoadError(
            f"no schema is known for {name}. Give one, with 'func' in the place of 'op'"
        )
    return parse_schema(text)


@cache
def _aten_schemas() -> dict[str, str]:
    with needs_extra("torch", "an 'op' entry that names one of PyTorch's ops"):
        text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    found = re.findall(r"^- func: (([^(]+).*)$", text, re.MULTILINE)
    return {f"aten::{name}": f"aten::{schema}" for schema, name in found}
