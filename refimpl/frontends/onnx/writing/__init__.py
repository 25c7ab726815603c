"""Writing ONNX models. Start with `model.py`.

A graph is first reworded in the primitives and dtypes that ONNX has (`corners`, `indexing`,
`carriers`). Then each node is spelt as ONNX nodes (`spelling`, `control`, `products`,
`layers`, `quantisation`).
"""
