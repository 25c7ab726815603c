"""From a table of ops to C++: declarations of the kernels, their registration, and stubs."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from refimpl.custom.codegen.signatures import argument_types, declarator, forwarding
from refimpl.custom.codegen.stubs import stub_body
from refimpl.custom.codegen.table import Entry, Requirement
from refimpl.errors import InputError
from refimpl.outputs import Outputs
from refimpl.schemas.c_interface import identifier
from refimpl.schemas.schema import Schema

HEADER, REGISTRATION, STUBS = "CustomOps.h", "RegisterCustomOps.cpp", "CustomOpsStubs.cpp"
_NOTICE = "// Written by `truefold codegen`, which replaces this file unless it has been edited.\n"
_FITS = """\
// Whether a tensor has this dtype, and is dense with its axes in this order, outermost first.
[[maybe_unused]] bool fits(const at::Tensor& tensor, at::ScalarType dtype, at::IntArrayRef order) {
  if (tensor.scalar_type() != dtype || tensor.dim() != int64_t(order.size())) return false;
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); stride *= tensor.size(*axis++)) {
    if (tensor.size(*axis) > 1 && tensor.stride(*axis) != stride) return tensor.numel() == 0;
  }
  return true;
}

[[maybe_unused]] bool fits(
    const std::optional<at::Tensor>& tensor, at::ScalarType dtype, at::IntArrayRef order) {
  return !tensor || fits(*tensor, dtype, order);
}

template <typename Tensors, typename = typename Tensors::iterator>
bool fits(const Tensors& tensors, at::ScalarType dtype, at::IntArrayRef order) {
  for (std::optional<at::Tensor> tensor : tensors) {
    if (!fits(tensor, dtype, order)) return false;
  }
  return true;
}
"""
_BOXED = """\
// A kernel that takes its arguments from the stack, so that it may differ in its C++ types.
template <auto* function>
void boxed(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  static const auto kernel = c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(function));
  kernel.callBoxed(op, keys, stack);
}
"""


def write_files(
    entries: Sequence[Entry], folder: str | os.PathLike[str], stubs: bool, outputs: Outputs
) -> list[Path]:
    """Nothing is written unless all can be. Earlier stubs stay only if they were edited."""
    _require_readable_by_torch(entries)
    texts = {HEADER: header(entries), REGISTRATION: _registration_file(entries)}
    texts |= {STUBS: stub_file(entries)} if stubs else {}
    Path(folder).mkdir(parents=True, exist_ok=True)
    with ExitStack() as drafts:
        for name, text in texts.items():
            draft = drafts.enter_context(outputs.writing(Path(folder, name)))
            draft.write_text(_NOTICE + text, encoding="utf-8")
    stale = Path(folder, STUBS)
    if not stubs and stale.is_file() and outputs.wrote(stale):
        stale.unlink()
    return [Path(folder, name) for name in texts]


def _require_readable_by_torch(entries: Sequence[Entry]) -> None:
    """Its own parser takes fewer defaults than ours, and aborts the process that loads the rest."""
    with suppress(ModuleNotFoundError):
        import torch

        for entry in (it for it in entries if not it.is_predefined):
            try:
                torch._C.parse_schema(str(entry.schema))
            except (RuntimeError, IndexError, ValueError) as error:
                cause = str(error).strip().splitlines()[0].rstrip(":")
                raise InputError(f"PyTorch would refuse {entry.schema}: {cause}") from None


def header(entries: Sequence[Entry]) -> str:
    declarations = _for_each_kernel(entries, lambda _, declared: f"{declared};")
    return f"#pragma once\n\n#include <ATen/core/Tensor.h>\n\n{declarations}"


def registration(entries: Sequence[Entry]) -> tuple[str, str]:
    """The wrappers' definitions, and the blocks that register them, by namespace as first seen."""
    wrappers, blocks = [], []
    for namespace, group in _by_namespace(entries).items():
        runnable = [entry for entry in group if entry.kernels]
        wrappers.append(_block(f"namespace {namespace}_ops", map(_wrapper, runnable)))
        schemas = (
            str(entry.schema).partition("::")[2] for entry in group if not entry.is_predefined
        )
        definitions = (f"  m.def({json.dumps(it, ensure_ascii=False)});" for it in schemas)
        blocks.append(_block(f"TORCH_LIBRARY_FRAGMENT({namespace}, m)", definitions))
        kernels = (f'  m.impl("{it.schema.local_name}", {_callable(it)});' for it in runnable)
        blocks.append(_block(f"TORCH_LIBRARY_IMPL({namespace}, CPU, m)", kernels))
    return "\n".join(filter(None, wrappers)), "\n".join(filter(None, blocks))


def stub_file(entries: Sequence[Entry]) -> str:
    """Each kernel is a weak symbol, so a real one that is linked in takes its place."""

    def stub(schema: Schema) -> str:
        return f"static {_function(declarator(schema, _stub_name(schema)), stub_body(schema))}"

    def kernel(schema: Schema, declared: str) -> str:
        body = forwarding(schema, f"::{schema.namespace}_stubs::{_stub_name(schema)}")
        return f"__attribute__((weak)) {_function(declared, body)}"

    stubs = (
        _block(
            f"namespace {namespace}_stubs", (stub(entry.schema) for entry in group if entry.kernels)
        )
        for namespace, group in _by_namespace(entries).items()
    )
    includes = f'#include "{HEADER}"\n\n#include <ATen/ops/empty.h>\n'
    return "\n".join(filter(None, [includes, *stubs, _for_each_kernel(entries, kernel)]))


def wrapper_name(schema: Schema) -> str:
    return f"wrapper_CPU_{schema.overload}_{schema.base_name}"


def _stub_name(schema: Schema) -> str:
    return f"{wrapper_name(schema)}_stub"


def _registration_file(entries: Sequence[Entry]) -> str:
    wrappers, blocks = registration(entries)
    includes = f'#include "{HEADER}"\n\n#include <torch/library.h>\n'
    return "\n".join([includes, _block("namespace", [_FITS, _BOXED, wrappers]), blocks])


def _callable(entry: Entry) -> str:
    """PyTorch aborts if two kernels of an op differ in C++ types, and its own follow no schema."""
    wrapper = f"{entry.schema.namespace}_ops::{wrapper_name(entry.schema)}"
    if entry.is_predefined:
        return f"torch::CppFunction::makeFromBoxedFunction<&boxed<&{wrapper}>>()"
    return f"TORCH_FN({wrapper})"


def _wrapper(entry: Entry) -> str:
    """It calls the first kernel that accepts the tensors."""
    schema, lines = entry.schema, []
    for kernel in entry.kernels:
        tests = " && ".join(sorted(map(_test, kernel.requirements)))
        statement = forwarding(schema, f"::{kernel.name}")
        lines.append(f"if ({tests}) {statement}" if tests else statement)
    if entry.kernels[-1].requirements:
        problem = f"{schema.name} has no kernel for these dtypes and dimension orders"
        lines.append(f'TORCH_CHECK(false, "{problem}");')
    return _function(declarator(schema, wrapper_name(schema)), *lines)


def _test(needed: Requirement) -> str:
    order = ", ".join(map(str, needed.dim_order))
    return f"::fits({identifier(needed.argument)}, at::ScalarType::{needed.dtype}, {{{order}}})"


def _for_each_kernel(entries: Sequence[Entry], write: Callable[[Schema, str], str]) -> str:
    """`write(schema, declarator)` for each distinct function, in its namespace."""
    namespaces: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        for kernel in entry.kernels:
            namespace, _, name = kernel.name.rpartition("::")
            text = write(entry.schema, declarator(entry.schema, name))
            namespaces[namespace].setdefault(name + argument_types(entry.schema), text)
    return "\n".join(_block(f"namespace {name}", it.values()) for name, it in namespaces.items())


def _by_namespace(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        if "." in entry.schema.namespace:
            raise InputError(f"PyTorch allows no dot in the namespace of {entry.schema.name}")
        groups[entry.schema.namespace].append(entry)
    return groups


def _function(declared: str, *statements: str) -> str:
    return "\n".join([f"{declared} {{", *(f"  {it}" for it in statements if it), "}"])


def _block(opening: str, lines: Iterable[str]) -> str:
    """Nothing, if there are no lines."""
    body = "\n".join(lines)
    return body and f"{opening} {{\n{body}\n}}\n"
