"""A call as the user wrote it, and which parts of its arguments are the graph's inputs."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from refimpl.frontends.numpy.arguments import replace_leaves, walk


@dataclass(frozen=True)
class Call:
    #: Every argument by name. The first `positional` were passed without theirs.
    arguments: Mapping[str, Any]
    positional: int
    #: Whether a leaf of an argument is an input of the graph. Other leaves stay what they are.
    is_input: Callable[[Any], bool] = lambda leaf: True

    @property
    def inputs(self) -> dict[str, Any]:
        """In the order of the graph's parameters, under dotted names such as `weights.0`."""
        parts = (part for argument in self.arguments.items() for part in walk(*argument))
        return {name: leaf for name, leaf, keys in parts if keys is None and self.is_input(leaf)}

    @property
    def args(self) -> list[Any]:
        return list(self.arguments.values())[: self.positional]

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(list(self.arguments.items())[self.positional :])

    def with_inputs(self, inputs: Iterable[Any]) -> "Call":
        new = dict(zip(self.inputs, inputs, strict=True))
        arguments = {name: replace_leaves(new.get, name, it) for name, it in self.arguments.items()}
        return replace(self, arguments=arguments)

    def apply(self, function: Callable[..., Any]) -> Any:
        """Call it as the user did, if it knows those names, and by position otherwise."""
        try:
            signature = inspect.signature(getattr(function, "forward", function))
            signature.bind(*self.args, **self.kwargs)
        except (TypeError, ValueError):
            return function(*self.arguments.values())
        return function(*self.args, **self.kwargs)
