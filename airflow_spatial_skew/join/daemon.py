"""PySpark's worker daemon for local mode. It loads the kernel once, and every worker that it forks has it."""

import gc
import sys

from airflow_spatial_skew.cluster.worker import is_spark_archive

if __name__ == "__main__":
    # The installed PySpark is the same as the zipped one, and has its byte code compiled.
    sys.path[:] = [entry for entry in sys.path if not is_spark_archive(entry)]
    gc.disable()

    from pyspark import daemon

    import airflow_spatial_skew.join.engine  # noqa: F401
    from airflow_spatial_skew.cluster.meter import loading_seconds
    from airflow_spatial_skew.join.task import warm_up

    warm_up()
    loading_seconds()
    gc.freeze()
    gc.enable()
    daemon.manager()  # type: ignore[no-untyped-call]
