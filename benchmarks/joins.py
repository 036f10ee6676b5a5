"""Whole `spatial-skew join` processes against whole Sedona or Spark processes, with equal rows required.

python benchmarks/joins.py FOLDER --cases lines sorted     against Sedona, at the best of a few settings
python benchmarks/joins.py FOLDER --cases dense --only -- --partitions 64     ours alone, with more options
"""

import argparse
import heapq
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from workloads import Workloads


class Case(NamedTuple):
    left: str
    right: str
    baselines: list[str]
    """Each is grid:partitions:indexed side, or `aqe` for Spark's own equi-join."""
    columns: str = "id,speed,id_right"
    options: tuple[str, ...] = ()
    test: str = "ST_Intersects(l.g, r.g)"


WIDE = ["id", "h3_r5", "speed", *(f"number{at}" for at in range(20)), *(f"text{at}" for at in range(6)), "id_right"]
NEAR = ("--predicate", "dwithin", "--distance", "0.0005", "--distance-unit", "crs")
TREES = ["quadtree:64:right", "kdbtree:16:right", "quadtree:64:left"]
CASES = {
    "dense": Case("pings", "districts", TREES),
    "stacked": Case("pings_stacked", "districts", ["equalgrid:200:right"]),
    "polygons": Case("buildings", "parcels", TREES, "id,id_right"),
    "giants": Case("pings", "zones", ["kdbtree:16:right"]),
    "wide": Case("pings_wide", "districts", TREES, ",".join(WIDE)),
    "lines": Case("roads", "districts", TREES, "id,id_right"),
    "dwithin": Case("pings", "stops", TREES, options=NEAR, test="ST_DWithin(l.g, r.g, 0.0005D)"),
    "self": Case("parcels", "parcels", TREES, "id,id_right"),
    "small_left": Case("districts_few", "pings", ["quadtree:16:left", "kdbtree:16:left"], "id,id_right"),
    "sorted": Case("pings_sorted", "districts", TREES),
    "even": Case("pings_even", "districts_even", TREES),
    "tiny": Case("pings_few", "districts_few", ["kdbtree:2:right"]),
    "keys": Case("pings_stacked", "cells", ["aqe"], options=("--on", "h3_r5"), test="l.h3_r5 = r.h3_r5"),
}
AQE = {
    "spark.sql.shuffle.partitions": 16,
    "spark.sql.join.preferSortMergeJoin": "false",
    "spark.sql.adaptive.maxShuffledHashJoinLocalMapThreshold": "64m",
    "spark.sql.adaptive.advisoryPartitionSizeInBytes": "16m",
    "spark.sql.adaptive.skewJoin.skewedPartitionFactor": 2,
    "spark.sql.adaptive.skewJoin.skewedPartitionThresholdInBytes": "16m",
}


def timed(line, env=None):
    start = time.perf_counter()
    done = subprocess.run(list(map(str, line)), env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - start, done.stdout


@contextmanager
def peak_memory():
    done, totals = threading.Event(), [0]

    def watch():
        while not done.wait(0.2):
            with suppress(psutil.NoSuchProcess):
                totals.append(sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)))

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    print(f"peak memory {max(totals) / 1e9:.1f} GB")


def run_ours(inputs, case, more):
    line = [
        "spatial-skew",
        "join",
        inputs.table(case.left),
        inputs.table(case.right),
        "bench.ours",
        "--catalog",
        "lake",
    ]
    seconds, printed = timed([*line, "--columns", case.columns, "--json", *case.options, *more], inputs.environment)
    return seconds, json.loads(printed)


def run_theirs(inputs, case, baseline, events):
    # Sedona is far faster on giants that were cut beforehand. That cutting is not timed.
    right, distinct = ("zones_cut", "DISTINCT") if case.right == "zones" else (case.right, "")
    shape = "" if baseline == "aqe" else ", ST_GeomFromWKB(geom_wkb) AS g"
    kept = ", ".join("r.id AS id_right" if name == "id_right" else f"l.{name}" for name in case.columns.split(","))
    sides = [f"(SELECT *{shape} FROM lake.{inputs.table(short)})" for short in (case.left, right)]
    query = f"SELECT {distinct} {kept} FROM {sides[0]} l JOIN {sides[1]} r ON {case.test}"
    names = (f"spark.sedona.join.{name}" for name in ("gridtype", "numpartition", "indexbuildside"))
    settings = AQE if baseline == "aqe" else dict(zip(names, baseline.split(":"), strict=True))
    if case.left == "districts_few":
        settings["spark.sedona.join.spatitionside"] = "right"
    settings = settings | {"spark.eventLog.enabled": "true", "spark.eventLog.dir": events.as_uri()}
    line = [sys.executable, Path(__file__).with_name("sedona_baseline.py"), inputs.folder, query]
    return timed([*line, *(f"{key}={value}" for key, value in settings.items())])[0]


def fingerprint(inputs, name):
    """The row count, and a sum that any changed pair would change."""
    rows = inputs.catalog.load_table(name).scan(selected_fields=("id", "id_right")).to_arrow()
    inputs.catalog.purge_table(name)
    left, right = (column.fill_null(-1).to_numpy().astype(np.uint64) for column in rows.columns)
    return rows.num_rows, int(((left * np.uint64(0x9E3779B97F4A7C15) + right) ** np.uint64(3)).sum())


def stage_figures(seconds):
    """With the stage's length on larger clusters, projected from these task times."""

    def projected(cores):
        free = [0.0] * cores
        for task in seconds:
            heapq.heapreplace(free, free[0] + task)
        return max(free)

    return (
        f"{len(seconds)} tasks, slowest {max(seconds):.2f} s, {max(seconds) / np.median(seconds):.2f}x the median; "
        f"projected on 16 and 128 cores: {projected(16):.2f} s, {projected(128):.2f} s"
    )


def their_tasks(events):
    from airflow_spatial_skew.metrics.eventlog import read_log

    stages = read_log(str(max(events.iterdir(), key=lambda log: log.stat().st_mtime))).stages
    stage = max(stages, key=lambda stage: (stage.is_join, stage.stage_id))
    return [task.seconds for task in stage.tasks]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the inputs are built once and kept")
    parser.add_argument("--scale", type=float, default=4, help="1 is 5 million points")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--baselines", type=int, default=3, help="how many of Sedona's settings to try")
    parser.add_argument("--also", nargs="+", choices=["function", "sedonadb"], default=[], help="other means to time")
    parser.add_argument("--memory", action="store_true", help="print the peak memory of all our processes together")
    parser.add_argument("--only", action="store_true", help="run no baseline")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, more = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    inputs = Workloads(args.folder, args.scale, args.seed)
    (events := inputs.folder / "events").mkdir(exist_ok=True)
    for name in args.cases:
        with peak_memory() if args.memory else nullcontext():
            seconds, run = run_ours(inputs, CASES[name], more)
        found = fingerprint(inputs, "bench.ours")
        tasks = [
            task["seconds"] - task["setup_seconds"]
            for each in run["stages"]
            if each["is_join"]
            for task in each["tasks"]
        ]
        print(
            f"{name} {' '.join(more)}: {found[0]:,} rows, {run['plan']['strategy']}, {seconds:.1f} s;",
            stage_figures(tasks),
            flush=True,
        )
        for means in args.also:
            case, script = CASES[name], Path(__file__).with_name("alternatives.py")
            tables = inputs.table(case.left), inputs.table(case.right)
            print(
                f"  {means}: {timed([sys.executable, script, means, inputs.folder, *tables, case.columns])[0]:.1f} s",
                flush=True,
            )
        for baseline in [] if args.only else CASES[name].baselines[: args.baselines]:
            theirs = run_theirs(inputs, CASES[name], baseline, events)
            same = "equal rows" if fingerprint(inputs, "bench.theirs") == found else "THE ROWS DIFFER"
            print(
                f"  {baseline}: {theirs:.1f} s, {theirs / seconds:.1f}x ours, {same};",
                stage_figures(their_tasks(events)),
                flush=True,
            )


if __name__ == "__main__":
    main()
