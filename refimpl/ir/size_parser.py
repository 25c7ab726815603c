"""The part of the text form that is sizes, and the limits that keep their algebra quick."""

from functools import lru_cache

from refimpl.errors import GraphError
from refimpl.ir import dims
from refimpl.ir.dims import Apply, Dim, Expr
from refimpl.ir.op import require
from refimpl.ir.tokens import Tokens

_MAX_TERMS = 256
_MAX_FACTORS = 64
_MAX_DEPTH = 64
_MAX_CHARACTERS = 16_384
_MAX_COEFFICIENT = 2**128


def read_size(tokens: Tokens) -> Dim:
    total = _term(tokens)
    while tokens.text in ("+", "-"):
        total = require_small(total + (1 if tokens.advance() == "+" else -1) * _term(tokens))
    return total


def _term(tokens: Tokens) -> Dim:
    total = _factor(tokens)
    while tokens.text in ("*", "//", "%"):
        operator, right = tokens.advance(), _factor(tokens)
        total = total * right if operator == "*" else dims.FUNCTIONS[operator](total, right)
        require_small(total)
    return total


def _factor(tokens: Tokens) -> Dim:
    if tokens.kind == "number":
        return require_small(tokens.integer())
    if tokens.accept("-"):
        return -_factor(tokens)
    if tokens.accept("("):
        inner = read_size(tokens)
        tokens.expect(")")
        return inner
    name = tokens.string() if tokens.kind == "string" else tokens.take("word", "a size")
    if name in ("min", "max") and tokens.text == "(":
        operands = tokens.sequence("(", lambda: read_size(tokens), ")")
        require(len(operands) == 2, f"{name} takes two sizes")
        return require_small(dims.FUNCTIONS[name](*operands))
    return require_small(dims.symbol(name))


def require_small(dim: Dim) -> Dim:
    """Return `dim`. Products are multiplied out, so a short line could otherwise fill memory."""
    if not (_is_small(dim) if isinstance(dim, Expr) else abs(dim) < _MAX_COEFFICIENT):
        raise GraphError("a size expression is too large")
    return dim


@lru_cache(maxsize=1 << 10)
def _is_small(dim: Expr) -> bool:
    monomials = [monomial for monomial, _ in dim.terms]
    return (
        len(monomials) <= _MAX_TERMS
        and all(len(monomial) <= _MAX_FACTORS for monomial in monomials)
        and all(abs(coefficient) < _MAX_COEFFICIENT for _, coefficient in dim.terms)
        and sum(len(atom.key) for monomial in monomials for atom in monomial) <= _MAX_CHARACTERS
        and _depth(dim) <= _MAX_DEPTH
    )


def _depth(dim: Dim) -> int:
    applied = {
        atom for monomial, _ in dims.terms(dim) for atom in monomial if isinstance(atom, Apply)
    }
    return max((1 + max(_depth(atom.left), _depth(atom.right)) for atom in applied), default=0)
