"""Range analysis, against every value that the counters of a small nest can take."""

import random

import pytest

from refimpl.ir.dims import Symbol, floor_divide, maximum, minimum, substitute
from refimpl.ir.ranges import DOWN, UP, Ranges, slope

N, OUTER, INNER = map(Symbol, "nij")
#: for i in range(n): for j in range(i + 1)
TRIANGLE = Ranges().in_loop(OUTER, N.expr).in_loop(INNER, OUTER.expr + 1)
POINTS = [{N: n, OUTER: i, INNER: j} for n in range(7) for i in range(n) for j in range(i + 1)]


def expression(chance, depth=3):
    if not depth or chance.random() < 0.2:
        return chance.choice([N.expr, OUTER.expr, INNER.expr, chance.randint(-3, 4)])
    a, b = expression(chance, depth - 1), expression(chance, depth - 1)
    divisor = chance.randint(2, 4)
    forms = a + b, a - b, a * b, minimum(a, b), maximum(a, b), floor_divide(a, divisor), a % divisor
    return chance.choice(forms)


@pytest.mark.parametrize("seed", range(8))
def test_bounds_proofs_and_slopes_hold_at_every_step(seed):
    chance, proved = random.Random(seed), 0
    for dim in (expression(chance) for _ in range(80)):
        values = [substitute(dim, point) for point in POINTS]
        proved += TRIANGLE.proves(dim)
        assert not TRIANGLE.proves(dim) or min(values) >= 0, dim
        assert [substitute(TRIANGLE.simplify(dim), point) for point in POINTS] == values, dim
        for direction in UP, DOWN:
            if (bound := TRIANGLE.bound(dim, direction)) is not None:
                assert all(direction * substitute(bound - dim, at) >= 0 for at in POINTS), dim
        if (direction := slope(dim, INNER)) is not None:
            change = substitute(dim, {INNER: INNER.expr + 1}) - dim
            steps = [substitute(change, point) for point in POINTS]
            assert all(direction * step >= 0 if direction else not step for step in steps), dim
    assert proved


def test_the_usual_indices_are_proved_to_be_in_range():
    n, i, j = N.expr, OUTER.expr, INNER.expr
    for index in i, j, i - j, n - 1 - i, floor_divide(i + j, 2):
        assert TRIANGLE.proves(index) and TRIANGLE.proves(n - 1 - index), index
    assert not TRIANGLE.proves(n - 1 - (i + 1))
