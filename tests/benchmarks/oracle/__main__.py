"""How often the oracle is wrong, and what it costs: python -m tests.benchmarks.oracle"""

import argparse

from tests.benchmarks.oracle import cost, detection, sixteen_bits

PARTS = ("correct", "faults", "sites", "cost", "kernels", "bugs", "chains", "large")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument(
    "--first-seed", type=int, default=2000, help="tuning used those below, or 4000 for 16 bits"
)
parser.add_argument("--seeds", type=int, default=10)
arguments = parser.parse_args()
seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)

if "correct" in arguments.only:
    detection.correct_runs(seeds, graphs_per_seed=60)
if "faults" in arguments.only:
    detection.planted_faults(seeds)
if "sites" in arguments.only:
    detection.single_sites(seeds)
if "cost" in arguments.only:
    cost.costs()
if "kernels" in arguments.only:
    sixteen_bits.correct_kernels(seeds)
if "bugs" in arguments.only:
    sixteen_bits.buggy_kernels(seeds)
if "chains" in arguments.only:
    sixteen_bits.chains(range(30 * seeds.start, 30 * seeds.stop))
if "large" in arguments.only:
    cost.large_costs()
