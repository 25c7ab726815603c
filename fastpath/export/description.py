"""The only C that is generated: an image as the data that `c/program.h` declares."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import starmap
from pathlib import Path

from fastpath.cpu.code import ObjectCode
from fastpath.cpu.libraries import pointer_name
from fastpath.cpu.target import Target
from fastpath.export.weights import WeightsFile
from fastpath.linker.linking import Linkage
from fastpath.plan.memory import ALIGNMENT
from fastpath.runtime import layout
from fastpath.runtime.image import cause_of
from fastpath.runtime.native import runtime_code
from refimpl.debugging.names import launch_name, printable, sources_of
from refimpl.debugging.stepping import Stepper, Watcher
from refimpl.ir.graph import Node, Value
from refimpl.ir.types import TensorType, type_of
from refimpl.loops.lowering import Launch
from refimpl.loops.steps import Swap


def c_string(text: str) -> str:
    """Any text as a literal, in which nothing can end a string or a comment, or be a trigraph."""
    data = text.encode(errors="surrogatepass").replace(b"\0", b"\xc0\x80")
    escaped = re.sub(rb"[^\w .,:@+=<>()\[\]-]", lambda match: rb"\%03o" % ord(match[0]), data)
    return f'"{escaped.decode()}"'


def layout_header() -> str:
    constants = {name: number for name, number in vars(layout).items() if name.isupper()}
    pairs = {**constants, "ALIGNMENT": ALIGNMENT}.items()
    return "enum {\n" + "".join(f"    {name} = {number},\n" for name, number in pairs) + "};\n"


def _braces(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def _array(c_type: str, items: Iterable[object]) -> str:
    """C has no empty array, so an unused element stands in for one."""
    listed = ",\n".join(map(str, items))
    return f"(const {c_type}[{'' if listed else 1}]){{{listed or 0}}}"


def _list(c_type: str, items: Iterable[object]) -> str:
    items = list(items)
    return _braces(len(items), _array(c_type, items))


class Description:
    def __init__(self, linkage: Linkage, target: Target) -> None:
        self._linkage, self._target = linkage, target
        self._image, self._plan = linkage.image, linkage.plan
        self._run = runtime_code("runner", "run", target)
        self._work = runtime_code("runner", "work", target)
        self._stepper = Stepper(self._plan.typed, Watcher())
        #: Buffers take turns at an address. These numbers tell the debug printer which is there.
        self._buffer_numbers: dict[Value, int] = {}
        swaps = (step for step in self._plan.steps if isinstance(step, Swap))
        self._swapped = {value for swap in swaps for value in swap.values}

    @property
    def objects(self) -> list[ObjectCode]:
        return [*self._image.code.values(), self._run, self._work]

    @property
    def imports(self) -> list[tuple[Path, str]]:
        """The library and the symbol of each C kernel."""
        pairs = (pair for code in self.objects for pair in code.imports.items())
        return sorted({(Path(library), symbol) for symbol, library in pairs})

    def write(self, source: Path, weights_path: Path, copies: Mapping[Path, str]) -> None:
        """`copies` says where in the export each imported library is."""
        image, weights = self._image, WeightsFile()
        sizes = (
            _braces(slot, c_string(printable(symbol.name)))
            for symbol, slot in image.size_slots.items()
        )
        launches = starmap(self._launch, self._linkage.launches.items())
        kernels = (_braces(at, code.symbol) for at, code in image.code.items())
        places = (_braces(at, weights.add(array)) for at, array in image.weights.items())
        imports = (
            _braces(c_string(copies[path]), c_string(symbol), f"&{pointer_name(path, symbol)}")
            for path, symbol in self.imports
        )
        fields = {
            "bytecode": _list("word", image.bytecode.flat),
            "argument_lists": _list("word", image.argument_lists),
            "frame": _list("word", image.frame),
            "kernels": _list("kernel", kernels),
            "imports": _list("import", imports),
            "weights": _list("weight", places),
            "sizes": _list("size", sizes),
            "arenas": _list("arena", starmap(_braces, self._linkage.reserved_arenas)),
            "inputs": _list("input", self._inputs(weights)),
            "outputs": _list("value", self._outputs()),
            "updates": _list("update", self._updates()),
            "faults": _list("fault", self._faults()),
            "launches": _list("launch", launches),
            "extensions": c_string(f",{','.join(self._target.extensions)},"),
            "run": f"(word (*)(word *, word, word, word *)){self._run.symbol}",
            "work": f"(void *(*)(void *)){self._work.symbol}",
        }
        size, checksum = weights.write(weights_path)
        fields |= {"weights_bytes": f"{size}u", "weights_checksum": f"{checksum}u"}
        lines = [
            '#include "program.h"',
            *(f"void {code.symbol}(void);" for code in self.objects),
            *(f"void *{pointer_name(*imported)};" for imported in self.imports),
            "const struct program program = {",
            *(f".{name} = {text}," for name, text in fields.items()),
            "};\n",
        ]
        source.write_text("\n".join(lines))

    def _value(
        self,
        name: str,
        tensor_type: TensorType,
        slot: int,
        is_written: bool = False,
        buffer: int = 0,
    ) -> str:
        """A `value` of `program.h`, in whose shape a fixed size n is ~n, and any other a slot."""
        texts = map(c_string, (name, tensor_type.dtype.name, printable(str(tensor_type))))
        port = _braces(*texts, tensor_type.dtype.itemsize, tensor_type.rank, int(is_written))
        shape = (
            ~dim if isinstance(dim, int) else self._linkage.slot_of_size[dim]
            for dim in tensor_type.shape
        )
        return _braces(port, c_string(printable(name)), slot, _array("word", shape), buffer)

    def _inputs(self, weights: WeightsFile) -> Iterator[str]:
        graph = self._image.interface
        positions = {value: at for at, value in enumerate(graph.parameters)}
        for slot, value in enumerate(graph.inputs, layout.ARGUMENTS):
            described = self._value(value.name, value.type, slot, value in graph.updates)
            initial = weights.add(graph.state[value]) if value in graph.state else 0
            yield _braces(described, positions.get(value, -1), initial)

    def _outputs(self) -> Iterator[str]:
        graph = self._image.interface
        named = zip(graph.output_names, graph.outputs, strict=True)
        for slot, (name, value) in enumerate(named, self._image.first_result):
            yield self._value(name, value.type, slot)

    def _updates(self) -> Iterator[str]:
        graph = self._image.interface
        for at, (target, value) in enumerate(graph.updates.items(), len(graph.outputs)):
            described = self._value(target.name, value.type, self._image.first_result + at)
            yield _braces(described, graph.inputs.index(target), int(at in self._image.in_place))

    def _faults(self) -> Iterator[str]:
        def fault(at: int, check: int, status: str, before: str, source: str) -> str:
            texts = (c_string(printable(text)) for text in (before, source and f", at {source}"))
            return _braces(at, check, f"TRUEFOLD_{status}", *texts)

        for at, node in self._image.checks.items():
            yield fault(at, 0, "BAD_SIZE", f"{node.op.name}: {cause_of(node)}", node.source)
        for at, culprits in self._image.blame.items():
            status = "KERNEL_FAILED" if at in self._image.external_calls else "BAD_INDEX"
            for check, culprit in enumerate(culprits, 1):
                if isinstance(culprit, Node):
                    cause = f"{culprit.op.name}: {cause_of(culprit)}"
                    yield fault(at, check, "BAD_SIZE", cause, culprit.source)
                else:
                    yield fault(at, check, status, f"{culprit[0]}: ", culprit[1])

    def _launch(self, at: int, launch: Launch) -> str:
        """What the debug printer needs."""
        slots = self._image.argument_lists[self._image.bytecode[at, layout.ARGUMENT_LIST] :]
        slot_of = dict(zip(launch.values, map(int, slots), strict=False))
        loaded, stored = launch.reads, launch.writes
        pairs = enumerate(zip(loaded, launch.in_graph[0] or loaded, strict=True))
        names = [self._stepper.name_of(*pair) or f"in{number}" for number, pair in pairs]
        arguments = [
            *(
                self._loaded(value, slot_of[value], name)
                for value, name in zip(loaded, names, strict=True)
            ),
            *(self._stored(value, slot_of[value], f"out{n}") for n, value in enumerate(stored)),
        ]
        texts = printable(launch_name(launch)), json.dumps(sources_of(launch.nodes))
        counts = len(loaded), len(stored)
        return _braces(at, *map(c_string, texts), *counts, _array("value", arguments))

    def _loaded(self, value: Value, slot: int, name: str) -> str:
        constant = self._plan.constants.get(value)
        if (weight := self._image.weights.get(slot)) is not None and weight is not constant:
            return self._value(f"{name} (packed)", type_of(weight), slot)
        return self._value(name, value.type, slot)

    def _stored(self, value: Value, slot: int, name: str) -> str:
        """The printer clears memory that passes to another buffer, but must not clear an input."""
        numbers, buffer = self._buffer_numbers, self._plan.aliases.get(value, value)
        number = numbers.setdefault(buffer, len(numbers) + 1)
        is_in_place = slot - self._image.first_result in self._image.in_place
        return self._value(
            name, value.type, slot, buffer=0 if is_in_place or buffer in self._swapped else number
        )
