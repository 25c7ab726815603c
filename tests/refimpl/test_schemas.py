import random
import re
from importlib.resources import files

import numpy as np
import pytest
from torchgen.model import FunctionSchema

from refimpl.errors import SchemaError
from refimpl.schemas.parser import parse_arguments, parse_schema
from refimpl.schemas.values import format_value

NATIVE = re.findall(
    r"^- func: (.*?)\s*$",
    (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(),
    re.MULTILINE,
)
UNSUPPORTED = {"Generator", "Storage", "Stream", "QScheme", "DeviceIndex", "SymBool", "Dimname"}


def test_every_schema_of_pytorch_reads_as_torchgen_reads_it():
    agreed = set()
    for text in NATIVE:
        theirs = FunctionSchema.parse(text)
        parts = [*theirs.schema_order_arguments(), *theirs.returns]
        bases = [re.match(r"\w+", str(it.type))[0] for it in parts]
        if lacking := [it for it in bases if it in UNSUPPORTED]:
            with pytest.raises(SchemaError, match=f"a supported type .* found '{lacking[0]}'"):
                parse_schema(text)
            continue
        ours = parse_schema(text)
        assert str(ours) == text
        assert ours.local_name == str(theirs.name) and ours.overload == theirs.name.overload_name
        assert [
            (it.name, str(it.type), it.alias, it.default_text)
            for it in (*ours.arguments, *ours.returns)
        ] == [
            (
                it.name or "",
                str(it.type),
                str(it.annotation or ""),
                getattr(it, "default", "") or "",
            )
            for it in parts
        ]
        arguments = theirs.arguments
        assert [it.name for it in ours.arguments if not it.is_keyword] == [
            it.name for it in arguments.flat_positional
        ]
        assert [it.name for it in ours.outs] == [it.name for it in arguments.out]
        assert [it.name for it in ours.written] == arguments.mutable_arg_names()
        kind = theirs.kind().name.replace("scratch", "out")
        # torchgen calls an op functional if it writes only `self`, and has no mark in its name.
        assert ours.kind == ("mutable" if kind == "functional" and theirs.is_mutable else kind), (
            text
        )
        agreed.add(ours.local_name)
    assert agreed >= {"add.Tensor", "add_.Tensor", "add.out", "cat", "max.dim", "convolution"}


def test_the_parts_of_a_schema():
    schema = parse_schema("ns::name.overload(Tensor x, int k=1, *, Tensor(a!) out) -> Tensor(a!)")
    x, k, out = schema.arguments
    assert (schema.namespace, schema.base_name, schema.overload) == ("ns", "name", "overload")
    assert (x.is_written, k.default, k.is_keyword) == (False, 1, False)
    assert out.is_written and out.is_keyword and schema.kind == "out"
    assert schema == parse_schema(
        " ns::name.overload( Tensor x,int k = 1,*,Tensor(a!) out)->(Tensor(a!))\n"
    )


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("int[2] a=3", (3, 3)),
        ("int[] a=[-2, 1]", (-2, 1)),
        ("float a=1", 1.0),
        ("float[]? a=[1e-05,.5]", (1e-5, 0.5)),
        ("Scalar a=1", 1),
        ("bool a=True", True),
        (r"str a='a, \'b\')'", "a, 'b')"),
        ("ScalarType? a=long", np.dtype("int64")),
        ("ScalarType a=float", np.dtype("float32")),
        ("MemoryFormat a=contiguous_format", "contiguous_format"),
        ('Device a="cpu"', "cpu"),
        ("Tensor? a=None", None),
    ],
)
def test_defaults(argument, value):
    schema = parse_schema(f"ns::f({argument}) -> ()")
    assert repr(schema.arguments[0].default) == repr(value)
    assert repr(parse_arguments(schema, f"a={format_value(value)}")) == repr((value,))


@pytest.mark.parametrize(
    ("marked", "expected"),
    [
        ("ns::f(Tensor x) ^Tensor", "'->'"),
        ("ns::f(Tensor x)^", "'->'"),
        ("ns::f(Tensor x ^Tensor y) -> ()", "',' or ')'"),
        ("ns::f(Tensor^) -> ()", "a name"),
        ("ns::^(Tensor x) -> ()", "the op's name"),
        ("ns::f(^Tenser x) -> ()", "a supported type"),
        ("ns::f(Tensor(^!) x) -> ()", "an alias"),
        ("ns::f(int k=^1.5) -> ()", "a value of type int"),
        ("ns::f(int k=^None) -> ()", "a value of type int"),
        ("ns::f(int k, ^int k) -> ()", "a name that no other argument has"),
        ("ns::f(int k, *^) -> ()", "','"),
        ("ns::f(*, Tensor(a!) out) -> ^Tensor", "Tensor(a!) as the result, to match out"),
        ("ns::f(*, Tensor(a!) out) -> ()^", "Tensor(a!) as the result, to match out"),
        ("ns::f(Tensor x) -> ^Tensor(a!)", "the alias of a written argument"),
        ("ns::f() -> Tensor y ^z", "the end"),
    ],
)
def test_a_bad_schema_gives_the_column_and_what_was_expected(marked, expected):
    message = f"column {marked.index('^') + 1} of .*: expected {re.escape(expected)}"
    with pytest.raises(SchemaError, match=message):
        parse_schema(marked.replace("^", ""))


def test_a_damaged_schema_reads_back_as_itself_or_gives_our_error():
    generator, survivors = random.Random(0), 0
    pieces = [*"()[]?!*,=.:'\"\\%-> \n\0é٣", "9" * 5000, "[" * 2000, "None", "1e999", "Tensor", ""]
    for _ in range(4000):
        text = generator.choice(NATIVE)
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(text) + 1)
            text = text[:at] + generator.choice(pieces) + text[at + generator.randint(0, 4) :]
        try:
            schema = parse_schema(text)
        except SchemaError:
            continue
        assert parse_schema(str(schema)) == schema
        survivors += 1
    assert survivors > 50
