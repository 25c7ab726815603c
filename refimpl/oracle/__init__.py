"""The oracle: is this answer right, and if not, which node is wrong? Start with `checking.py`.

- Bounds: `propagation` carries `estimates` through a graph, under one of the error `models`. The
  rules for ops are in `pointwise`, `sums`, `selections`, `algorithm_tolerance` and `opaque`.
  `stepwise` adds what a kernel for 16-bit tensors may round.
- Calls: `specifications` reads a function into a graph, and `candidates` runs what is checked, on
  copies of the arguments in a `sandbox`.
- Backward passes: `gradients` holds what `differentiating` a kernel gives to the graph's `vjp`, by
  the arguments and by a module's `weights`.
- Verdicts: `judging` cuts a large check into `tiles`, by the rules in `boxes`. A `trial` holds each
  against the estimates, by `comparing` elements and by looking for `patterns`, for a `report`.
- Blame: `kernels` and `black_box` judge `pieces` of the graph, and `causes` tries known faults.
- Small cases: `reproducing` drives `shrinking`, and `standalone` writes the result as a test.
"""
