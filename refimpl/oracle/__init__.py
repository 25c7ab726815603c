"""The oracle: is this answer right, and if not, which node is wrong? Start with `checking.py`.

- Bounds: `propagation` carries `estimates` through a graph, under one of the error `models`. The
  rules for ops are in `pointwise`, `sums`, `selections`, `algorithm_tolerance` and `opaque`.
- Calls: `specifications` reads a function into a graph, and `candidates` runs what is checked, on
  copies of the arguments in a `sandbox`.
- Verdicts: `judging` holds a candidate's results against the estimates, and gives a `report`.
- Blame: `kernels` and `black_box` judge `pieces` of the graph, and `causes` tries known faults.
- Small cases: `reproducing` drives `shrinking`, and `standalone` writes the result as a test.
"""
