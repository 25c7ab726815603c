"""Without `ml_dtypes`, an exported package takes a bfloat16 input only as its bits."""

import sys

import numpy as np
import pytest

import fastpath
import refimpl
from refimpl.ir.types import bfloat16
from tests.embedding import needs, run_in_numpy_alone

pytestmark = [needs("cc"), pytest.mark.skipif(sys.platform != "linux", reason="it is for Linux")]


def test_a_list_of_numbers_is_not_taken_for_bits(tmp_path):
    x = np.array([1, 2], bfloat16())
    graph = refimpl.trace(lambda x: x.astype(np.float32) * 2, x)
    script = f"""
print(model.run(np.array({x.view(np.uint16).tolist()}, np.uint16))[0].tolist())
for numbers in [1, 2], [1.0, 2.0]:
    try:
        model.run(numbers)
    except ValueError as error:
        print(error)
"""
    folder = fastpath.export(graph, tmp_path / "double")
    from_bits, *errors = run_in_numpy_alone(folder, script).splitlines()
    assert from_bits == str((x.astype(np.float32) * 2).tolist())
    assert len(errors) == 2 and all("'x'" in error and "ml_dtypes" in error for error in errors)
