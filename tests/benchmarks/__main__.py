"""Race the workloads against NumPy, PyTorch and JAX, and models against ONNX Runtime.

python -m tests.benchmarks [--threads N] [--only NAME ...]
"""

import argparse
import os

parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--only", nargs="+", metavar="NAME", help="workloads, 'models' or 'folding'")
arguments = parser.parse_args()

# The peers size their thread pools when they are imported.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = str(arguments.threads)

from tests.benchmarks import folding, kernels, models  # noqa: E402

kernels.race_workloads(
    arguments.only or list(kernels.WORKLOADS), arguments.threads, arguments.rounds
)
if not arguments.only or "models" in arguments.only:
    models.race_models(arguments.threads, arguments.rounds)
if not arguments.only or "folding" in arguments.only:
    folding.race_folders(arguments.threads, arguments.rounds)
