"""Models against ONNX Runtime, and the interpreter against ONNX's own reference."""

from functools import partial

import onnx.reference

import fastpath
import refimpl
from refimpl.cli.bench import onnx_runtime
from refimpl.cli.terminal import print_table
from refimpl.cli.timing import race, relative_difference
from refimpl.loading import local_file
from tests.minilm import MINILM, sentences


def race_models(threads, rounds):
    path = str(local_file(MINILM))
    program, rows = fastpath.compile(path, threads=threads), []

    def add_row(name, peer_name, ours, peer):
        difference = relative_difference(ours(), peer())
        assert difference < 1e-5, f"{name} is off by {difference}"
        mine, theirs = race({"truefold": ours, peer_name: peer}, rounds).values()
        rows.append(
            [name, f"{mine * 1e3:.1f}", peer_name, f"{theirs * 1e3:.1f}", f"{theirs / mine:.2f}"]
        )

    for batch, length in (1, 16), (1, 128), (1, 512), (8, 64):
        inputs = sentences(batch, length)
        peer = onnx_runtime(path, threads, inputs)
        add_row(f"MiniLM {batch}x{length}", "ONNX Runtime", partial(program, **inputs), peer)
    inputs = sentences(1, 128)
    interpreter = partial(refimpl.Interpreter(refimpl.load(path)), **inputs)
    reference = partial(onnx.reference.ReferenceEvaluator(path).run, None, inputs)
    add_row("MiniLM 1x128, interpreted", "onnx.reference", interpreter, reference)
    print_table([[f"ms, {threads} thread(s)", "truefold", "peer", "its time", "ratio"], *rows])
