"""Folding an ONNX model by editing it, so that every node which stays is a copy of itself.

A graph forgets too much for that, and holds only the ops that truefold reads. Here a node is read
only to compute its result, once its operands are known.

1. `analysis` walks the model, and records each node as a step between tensors (`steps`), with what
   `propagation` knows of their shapes and elements. It trusts nothing that is in `disputes`.
2. `editing` chooses the constants to store, and copies the nodes that are still needed.
"""
