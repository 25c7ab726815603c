"""A schema, such as `ns::name.overload(Tensor x, int k=1, *, Tensor(a!) out) -> Tensor(a!)`."""

from dataclasses import dataclass, field
from typing import Any

BASE_TYPES = (
    *("Tensor", "int", "SymInt", "bool", "float", "str", "Scalar"),
    *("ScalarType", "MemoryFormat", "Layout", "Device"),
)
_IN_PLACE_OPERATORS = ("and", "or", "xor", "lshift", "rshift", "add", "sub", "mul", "div")


@dataclass(frozen=True)
class Type:
    """`base`, or a list of it. `Tensor?[]` has optional items, and `int[]?` is itself optional."""

    base: str
    is_optional: bool = False
    is_list: bool = False
    has_optional_items: bool = False
    #: In `int[2]`, how often a single value is repeated.
    length: int = 0

    @property
    def item(self) -> "Type":
        return Type(self.base, self.has_optional_items)

    def __str__(self) -> str:
        listed = f"{self.item}[{self.length or ''}]" if self.is_list else self.base
        return f"{listed}?" if self.is_optional else listed


TENSOR = Type("Tensor")


@dataclass(frozen=True)
class Parameter:
    """An argument or a result. Tensors with the same `alias`, such as "a!", share memory."""

    type: Type
    name: str = ""
    alias: str = ""
    is_keyword: bool = False
    #: The default as it was written, or "" if there is none, and its value.
    default_text: str = field(default="", compare=False)
    default: Any = field(default=None, compare=False)

    @property
    def is_tensor(self) -> bool:
        return self.type.base == "Tensor"

    @property
    def is_written(self) -> bool:
        return "!" in self.alias

    def __str__(self) -> str:
        type_text = str(self.type).replace("Tensor", f"Tensor({self.alias})", bool(self.alias))
        declared = f"{type_text} {self.name}".strip()
        return f"{declared}={self.default_text}" if self.default_text else declared


@dataclass(frozen=True)
class Schema:
    namespace: str
    base_name: str
    overload: str
    arguments: tuple[Parameter, ...]
    returns: tuple[Parameter, ...]

    @property
    def local_name(self) -> str:
        return f"{self.base_name}.{self.overload}" if self.overload else self.base_name

    @property
    def name(self) -> str:
        return f"{self.namespace}::{self.local_name}" if self.namespace else self.local_name

    @property
    def written(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.arguments if parameter.is_written)

    @property
    def outs(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.written if parameter.is_keyword)

    @property
    def fresh_returns(self) -> tuple[Parameter, ...]:
        """The results that are not simply a written argument."""
        return tuple(parameter for parameter in self.returns if not parameter.is_written)

    @property
    def kind(self) -> str:
        name = self.base_name
        if self.outs or not self.written:
            return "out" if self.outs else "functional"
        is_operator = name in (f"__i{operator}__" for operator in _IN_PLACE_OPERATORS)
        is_marked = is_operator or (name.endswith("_") and not name.endswith("__"))
        return "inplace" if is_marked else "mutable"

    def argument_behind(self, result: Parameter) -> Parameter:
        """The written argument that `result` is."""
        return next(parameter for parameter in self.arguments if parameter.alias == result.alias)

    def __str__(self) -> str:
        arguments = [str(parameter) for parameter in self.arguments if not parameter.is_keyword]
        if keywords := [str(parameter) for parameter in self.arguments if parameter.is_keyword]:
            arguments += ["*", *keywords]
        returns = ", ".join(map(str, self.returns))
        returns = returns if len(self.returns) == 1 else f"({returns})"
        return f"{self.name}({', '.join(arguments)}) -> {returns}"
