"""Rough prices, in additions. They only ever choose between plans that are all correct."""

from refimpl.ir.dims import Dim, Symbol, atoms, substitute
from refimpl.ir.op import OPS, Accuracy

_TYPICAL_SIZE = 128
_DIVISIONS = ("div", "sqrt", "quot", "rem")


def price(op_name: str) -> int:
    if getattr(OPS.get(op_name), "accuracy", None) is Accuracy.BOUNDED:
        return 20
    if op_name == "random_bits":
        return 100
    return 6 if op_name in _DIVISIONS else 1


def typical(dim: Dim) -> int:
    """A guess at a size that is not known until the graph runs."""
    guesses = {atom: _TYPICAL_SIZE for atom in atoms(dim) if isinstance(atom, Symbol)}
    return max(substitute(dim, guesses), 1)
