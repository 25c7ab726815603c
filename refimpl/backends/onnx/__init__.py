"""Writing graphs as ONNX models. Start with `model.py`. Importing this package imports `onnx`.

1. Nodes that still compute the ONNX node they were read from become it again (`originals`).
2. The rest is legalised: rewritten in the ops that ONNX has (`pointwise`, `indexing`, `layers`,
   `products`, `quantisation`, `narrow`), and promoted to dtypes that runtimes have (`promotion`).
3. An emitter turns each node into ONNX nodes (`emitters`, `control`, `custom`).
4. The checks on sizes become `guards`.

`folding` takes no graph: it edits a model.
"""

from importlib import import_module

from refimpl.errors import needs_extra

with needs_extra("onnx", "writing ONNX"):
    import_module("onnx")
