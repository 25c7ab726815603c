"""Writing ONNX models. Start with `model.py`.

Nodes that still are the ONNX node they were read from become that again (`originals`).
The rest is legalised in the primitives and dtypes that ONNX has (`corners`, `indexing`,
`carriers`). Then each node is spelt as ONNX nodes (`spelling`, `control`, `products`,
`layers`, `quantisation`), and the checks on sizes become `guards`.
"""
