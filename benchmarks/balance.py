"""The join stage's slowest task over its median, as Spark timed them, beside what the machine does to equal tasks.

python benchmarks/balance.py FOLDER --runs 5

A plan is seeded, so a task has the same rows in every run. Its median over the runs keeps what is due to those rows
or to its place in the stage, and drops the machine's pauses.
"""

import argparse
import time
from multiprocessing import Pool
from pathlib import Path

import numpy as np
from cases import CASES
from joins import run_ours
from workloads import Workloads


def sorting_seconds(rounds):
    values = np.random.default_rng(0).random(1 << 20)
    start = time.perf_counter()
    for _ in range(rounds):
        np.sort(values)
    return time.perf_counter() - start


def equal_tasks(count, seconds):
    """The same work in every task, on all cores, with no Spark."""
    rounds = max(round(seconds / sorting_seconds(10) * 10), 1)
    with Pool() as pool:
        return pool.map(sorting_seconds, [rounds] * count, chunksize=1)


def describe(runs):
    def ratio(tasks):
        return f"{max(tasks) / np.median(tasks):.2f}"

    each, steady = ", ".join(map(ratio, runs)), ratio(np.median(runs, axis=0))
    return f"{each}; by each task's median {steady}; tasks of {np.median(runs):.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the inputs are built once and kept")
    parser.add_argument("--scale", type=float, default=4, help="1 is 5 million points")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["dense", "stacked", "polygons", "giants"])
    parser.add_argument("--tasks", type=int, default=64)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    inputs = Workloads(args.folder, args.scale, args.seed)
    for name in args.cases:
        joins, controls = [], []
        for _ in range(args.runs):
            joins.append(run_ours(inputs, CASES[name], ["--partitions", args.tasks])["tasks"])
            controls.append(equal_tasks(args.tasks, np.median(joins[-1])))
        print(f"{name}: {describe(joins)}\n  equal tasks: {describe(controls)}", flush=True)


if __name__ == "__main__":
    main()
