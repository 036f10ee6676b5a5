"""Time and peak memory of `spatial-skew diagnose` on a large event log: `python benchmarks/large_log.py [MB]`.

The log is the worst case for memory: nothing but tasks, all in one Sedona join stage. Each task has the events that
Spark 4.1 writes for such a task, about 3.3 kB in all.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COUNTERS = ["buildCount", "streamCount", "candidateCount", "resultCount"]
SQL_METRICS = ["duration", "shuffle bytes written", "shuffle records written", "data size", "number of output rows"]


def task_template() -> str:
    """Two lines, with a `%(name)d` for each figure that varies."""
    info = {"Task ID": "@task", "Index": "@task", "Attempt": 0, "Partition ID": "@task", "Launch Time": "@launch"}
    info |= {"Executor ID": "7", "Host": "worker-7", "Locality": "PROCESS_LOCAL", "Speculative": False}
    info |= {"Getting Result Time": 0, "Finish Time": 0, "Failed": False, "Killed": False, "Accumulables": []}
    start = {"Event": "SparkListenerTaskStart", "Stage ID": 0, "Stage Attempt ID": 0, "Task Info": info}
    names = [*(f"sedona.spatialjoin.{name}" for name in COUNTERS), *SQL_METRICS]
    flags = {"Internal": True, "Count Failed Values": True, "Metadata": "sql"}
    updates = [{"ID": at, "Name": name, "Update": "@rows", "Value": "@launch"} | flags for at, name in enumerate(names)]
    unused = {f"Figure That Nobody Reads {number}": 0 for number in range(20)}
    metrics = {"Executor Run Time": "@time", "Executor CPU Time": "@cpu", "JVM GC Time": 12, "Disk Bytes Spilled": 0}
    metrics["Shuffle Read Metrics"] = {"Remote Bytes Read": "@cpu", "Total Records Read": "@rows", "Fetch Wait Time": 3}
    metrics["Shuffle Write Metrics"] = {"Shuffle Bytes Written": "@rows", "Shuffle Records Written": "@rows"}
    end = start | {"Event": "SparkListenerTaskEnd", "Task End Reason": {"Reason": "Success"}}
    end |= {"Task Info": info | {"Finish Time": "@finish", "Accumulables": updates}}
    end |= {"Task Executor Metrics": unused, "Task Metrics": metrics}
    text = line(start) + line(end)
    for name in ("task", "launch", "finish", "rows", "time", "cpu"):
        text = text.replace(f'"@{name}"', f"%({name})d")
    return text


def line(event: dict) -> str:
    return json.dumps(event, separators=(",", ":")) + "\n"


def write_log(path: Path, size: int) -> int:
    """Returns the number of tasks. The hundredth has fifty times the rows of the others."""
    template, chance, begun = task_template(), random.Random(0), 1_700_000_000_000
    stage = {"Stage ID": 0, "Stage Name": "join", "Submission Time": begun}
    with path.open("w") as file:
        file.write(line({"Event": "SparkListenerLogStart", "Spark Version": "4.1.3"}))
        file.write(line({"Event": "SparkListenerExecutorAdded", "Executor Info": {"Total Cores": 400}}))
        file.write(line({"Event": "SparkListenerStageSubmitted", "Stage Info": stage}))
        task = written = 0
        while written < size:
            rows = chance.randrange(100_000, 120_000) * (50 if task == 100 else 1)
            took, launch = rows // 50, begun + 5 * task
            figures = {"task": task, "launch": launch, "finish": launch + took, "rows": rows, "time": took}
            written += file.write(template % (figures | {"cpu": took * 900_000}))
            task += 1
        end = begun + 5 * task + 120_000
        file.write(line({"Event": "SparkListenerStageCompleted", "Stage Info": stage | {"Completion Time": end}}))
        file.write(line({"Event": "SparkListenerApplicationEnd", "Timestamp": end}))
    return task


def measure(megabytes: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        log, reply = Path(folder, "log"), Path(folder, "reply")
        tasks, started = write_log(log, megabytes * 1_000_000), time.monotonic()
        with reply.open("w") as output:
            command = [Path(sys.executable).with_name("spatial-skew"), "diagnose", log, "--json"]
            usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)[2]
        seconds, found = time.monotonic() - started, json.loads(reply.read_text())
    return {
        "log_mb": megabytes,
        "tasks": tasks,
        "tasks_read": found["stages"][0]["tasks"],
        "finding": found["findings"][0]["kind"],
        "seconds": round(seconds, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6),
    }


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]) if sys.argv[1:] else 1000)))
