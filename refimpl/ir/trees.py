"""Nested tuples, lists and dicts: the shapes in which functions return their arrays."""

from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree like `tree`, with `function` applied to each leaf. None is not a leaf."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        rebuild = getattr(tree, "_make", tree.__class__)  # named tuples stay named
        return rebuild([map_leaves(function, item) for item in tree])
    return None if tree is None else function(tree)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of `tree`, and a tree like it that holds their positions."""
    leaves: list[Any] = []

    def number(leaf: Any) -> int:
        leaves.append(leaf)
        return len(leaves) - 1

    return leaves, map_leaves(number, tree)
