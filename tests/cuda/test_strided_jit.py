"""Under `jit`, a reshape of a strided array on a device is a view only where NumPy's is."""

import numpy as np
import pytest

import fastpath
from fastpath.cuda.discovery import find_device
from tests.contract import assert_same_bits
from tests.cuda.devices import needs_the_extra, whole
from tests.cuda.test_calls import view_on

pytestmark = [needs_the_extra, pytest.mark.usefixtures("simulated")]


def bump_flat(x):
    y = x.reshape(-1)
    y += 100
    return y


def every_other(x):
    return x[:, ::2]


def test_a_reshape_writes_through_only_if_it_is_a_view():
    jitted = fastpath.jit(bump_flat, device="cuda")
    # The first is a view. So is the last, though it has gaps.
    cases = (3, 3, np.asarray), (3, 3, np.transpose), (4, 2, np.transpose), (3, 6, every_other)
    for rows, columns, view in cases:
        base = whole(rows, columns)
        x = view_on(find_device(), base, view(base))
        found = jitted(x)
        assert_same_bits([np.asarray(found), np.asarray(x.array)], [bump_flat(view(base)), base])
