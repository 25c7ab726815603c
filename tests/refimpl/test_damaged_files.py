"""Whatever a file holds, loading it gives a graph or one of truefold's errors, in little memory."""

import io
import re
import struct
import tracemalloc
import zipfile
from pathlib import Path

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings

import refimpl
from refimpl.ir.op import OPS
from tests.contract import assert_same_bits
from tests.random_graphs import random_case

VERSION_1 = Path(__file__).parents[1] / "data" / "version1.npz"
SAVED = VERSION_1.read_bytes()
with zipfile.ZipFile(VERSION_1) as archive:
    MEMBERS = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
    TEXT = np.load(archive.open("text.npy")).tobytes()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "model.npz"


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def zipped(compression=zipfile.ZIP_STORED, **changes):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in (MEMBERS | changes).items():
            if data is not None:
                archive.writestr(f"{name}.npy", data)
    return file.getvalue()


def with_text(old, new):
    return zipped(text=npy(np.frombuffer(TEXT.replace(old, new), np.uint8)))


def with_a_huge_member():
    """The zip's directory says that the last member takes 2 GB."""
    data = bytearray(zipped())
    struct.pack_into("<II", data, data.rindex(b"PK\1\2") + 20, 2**31, 2**31)
    return bytes(data)


def refusal(data, path):
    """The message that loading `data` gives, or None if it loads."""
    path.write_bytes(data)
    tracemalloc.start()
    try:
        refimpl.load(path)
    except refimpl.TruefoldError as error:
        assert str(error).startswith(f"{path}: ")
        return str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 30_000_000
    return None


def test_a_saved_file_of_version_1_loads_runs_and_saves_as_it_was(tmp_path):
    graph = refimpl.load(VERSION_1)
    assert graph.metadata == {"author": "Zoë"}
    program, ramp = refimpl.Interpreter(graph), np.arange(70, dtype=np.float32)
    assert_same_bits(program(np.ones((1, 70), np.float32)), ramp[None] + 1)
    assert_same_bits(program(np.ones((1, 70), np.float32)), 2 * ramp[None] + 1)
    refimpl.save(graph, tmp_path / "again.npz")
    with np.load(tmp_path / "again.npz") as again:
        assert {name: npy(array) for name, array in again.items()} == MEMBERS


DAMAGED_ARCHIVES = {
    "the file is empty": b"",
    "version 2 of the saved format": zipped(truefold_version=npy(2), text=b"a new layout"),
    "truefold_version is not an integer": zipped(truefold_version=npy([1, 1])),
    "not a saved graph": zipped(truefold_version=None),
    "lacks its text": zipped(text=None),
    "no array named array1": zipped(array1=None),
    "damaged or cut short": SAVED[:-30],
    "Bad CRC": SAVED.replace(struct.pack("<f", 69), struct.pack("<f", 96)),
    "is compressed": zipped(zipfile.ZIP_DEFLATED),
    "claim more than the file's": with_a_huge_member(),
    "claims 28,000,000,000 bytes, but holds 280": zipped(
        array1=MEMBERS["array1"].replace(b"70), }        ", b"7000000000), }")
    ),
    "not a row-major array of numbers": zipped(array1=npy(np.array([{}]))),  # a pickle
    "array1 is float64[1, 70], not f32[1, 70]": zipped(array1=npy(np.zeros((1, 70)))),
    "state cannot share": with_text(b"state ", b"state %twin = f32[1, 70](@array0), state "),
    "must be UTF-8": with_text(b"author", b"\xff"),
}


@pytest.mark.parametrize("cause", DAMAGED_ARCHIVES)
def test_what_is_wrong_with_a_saved_file_is_named(cause, path):
    assert cause in refusal(DAMAGED_ARCHIVES[cause], path)


def nested(template, innermost, depth):
    for _ in range(depth):
        innermost = template.format(innermost)
    return innermost


def with_size(size):
    return f"graph(%x: f32[a, b, c, d]) {{ %y = size(value={size}) return %y }}"


SUMS = ", ".join(f"a{number} + b{number}" for number in range(32))
REGION = "graph(%c: bool[]) {{ if(%c, %c, then={}, otherwise=graph(%c: bool[]) {{ return () }})"
COSTLY_TEXTS = [
    (with_size("*".join(["(a + b + c + d)"] * 60)), "too large"),
    (with_size(nested("({} // b) * (a + b + c + d)", "a", 40)), "too large"),
    (with_size(nested("({} % b + c)", "a", 100)), "too large"),
    (with_size("*".join(["9" * 30] * 1000)), "too large"),
    (with_size("9" * 10_000), "at most 39 digits"),
    (with_size(nested("({})", "a", 10_000)), "nest too deep"),
    (f"graph(%x: f32[{SUMS}]) {{ %y = reshape(%x, shape=[1]) return %y }}", "too large"),
    (f"graph() {{ return {nested('[{}]', '', 65)} }}", "nest over 64 deep"),
    (nested(REGION + " return () }}", "", 100), "nest over 64 deep"),
    ("graph(state %s = f32[4000000000](1.0)) { return %s }", "4000000000 elements, not 1"),
    (f"graph(state %s = f32[0, {2**62}, {2**62}]()) {{ return %s }}", "too large"),
]


@pytest.mark.parametrize(("text", "cause"), COSTLY_TEXTS, ids=range(len(COSTLY_TEXTS)))
def test_a_short_text_cannot_ask_for_much(text, cause, path):
    assert cause in refusal(text.encode(), path)


def test_a_size_whose_bound_no_float_holds(path):
    size = "*".join([f"(a % {10**30})"] * 20) + "*b"
    assert refusal(with_size(f"max({size}, c)").encode(), path) is None


def splices(length):
    filler = st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, b"-", b"9" * 12])
    return st.tuples(st.integers(0, length), st.integers(0, 4), filler)


@settings(max_examples=300)
@given(splice=splices(len(SAVED)))
def test_damage_to_a_zip_is_noticed_or_harmless(splice, path):
    start, length, filler = splice
    if refusal(SAVED[:start] + filler + SAVED[start + length :], path) is None:
        assert str(refimpl.load(path)) == str(refimpl.load(VERSION_1))


@settings(max_examples=300)
@given(name=st.sampled_from(list(MEMBERS)), splice=splices(128))
def test_damage_to_a_header_that_the_crc_does_not_show(name, splice, path):
    (start, length, filler), data = splice, MEMBERS[name]
    message = refusal(zipped(**{name: data[:start] + filler + data[start + length :]}), path)
    assert message is None or "\n" not in message


@settings(max_examples=300)
@given(seed=st.integers(0, 40), random=st.randoms(use_true_random=True))
def test_other_numbers_and_ops_in_the_text_of_random_graphs(seed, random):
    text = re.sub(r"(%\d+): \w+\[.*?\]", r"\1", str(random_case(seed).graph))
    word = random.choice(list(re.finditer(r"\b\d+\b|\w+(?=\()", text)))
    others = ["-1", "0", "3", "n0", "9" * 18, "9" * 38] if word[0].isdigit() else list(OPS)
    try:
        graph = refimpl.parse(text[: word.start()] + random.choice(others) + text[word.end() :])
    except refimpl.GraphError as error:
        assert str(error)
    else:
        assert str(refimpl.parse(str(graph))) == str(graph)
