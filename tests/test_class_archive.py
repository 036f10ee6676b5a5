"""The classes that a JVM saves, so that later ones start sooner."""

import os
import shlex
import subprocess

import pytest

from airflow_spatial_skew.cli import rehearsal
from airflow_spatial_skew.runtime.job import Job
from airflow_spatial_skew.spark.class_archive import SWITCH, archive_environment, archive_path, saved_archive
from airflow_spatial_skew.spark.java import java_command
from airflow_spatial_skew.spark.settings import PACKAGES, WITH_SEDONA


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The last word of each rehearsal's command. `make test` has run a real one."""
    lines = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    monkeypatch.delenv(SWITCH)
    monkeypatch.setattr(rehearsal.subprocess, "Popen", lambda line, **_: lines.append(line[-1]))
    return lines


@pytest.mark.slow
def test_a_job_takes_sparks_classes_from_the_archive(bench, tmp_path):
    if not saved_archive():
        pytest.skip("`make classes` has not been run")
    table, loaded = bench.shapes(["POINT (0 0)"]), tmp_path / "loaded.txt"
    options = {"SPARK_SUBMIT_OPTS": f"-Xlog:class+load:file={loaded}"}
    assert bench.command("join", table, table, bench.name(), env=options).returncode == 0
    assert " org.apache.spark.SparkContext source: shared objects file" in loaded.read_text()


def test_each_archive_is_tried_once_and_fetches_no_new_jar(lake, started):
    for job in (Job(lake), Job(lake), Job(lake, jars=WITH_SEDONA, conf={PACKAGES: ""})):
        rehearsal.rehearse_later(job)
    assert started == [rehearsal.__name__]
    rehearsal.rehearse_later(Job(lake, jars=WITH_SEDONA))
    assert started[1:] == ["sedona"]


@pytest.mark.parametrize("variable", [SWITCH, "SPARK_CONF_DIR", "HADOOP_CONF_DIR"])
def test_none_is_saved_when_switched_off_or_under_a_clusters_settings(lake, started, monkeypatch, variable):
    monkeypatch.setenv(variable, "false")
    rehearsal.rehearse_later(Job(lake))
    assert started == []


def test_a_damaged_archive_is_ignored_and_a_users_own_is_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    monkeypatch.setenv("SPARK_SUBMIT_OPTS", "-Dmine=1")
    assert archive_environment() == {}
    path = archive_path(False)
    path.parent.mkdir(parents=True)
    path.write_bytes(os.urandom(5000))

    options = shlex.split(archive_environment()["SPARK_SUBMIT_OPTS"])

    assert (options[0], options[-1]) == (f"-XX:SharedArchiveFile={path}", "-Dmine=1")
    done = subprocess.run([java_command(), *options, "-version"], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"")
    monkeypatch.setenv("SPARK_SUBMIT_OPTS", "-XX:SharedArchiveFile=mine.jsa")
    assert archive_environment() == {}
