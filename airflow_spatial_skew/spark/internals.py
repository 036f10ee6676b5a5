"""All that we need of Spark beyond its public Python API. Tested on Spark 3.5 and 4.1."""

import atexit
import json
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from py4j.protocol import Py4JError
from pyspark import RDD, SparkContext
from pyspark.serializers import NoOpSerializer
from pyspark.sql import DataFrame, SparkSession
from pyspark.traceback_utils import SCCallSiteSync

from airflow_spatial_skew.spark.worker import ENVIRONMENT


def jvm(context: SparkContext) -> Any:
    return context._jvm


def java_session(spark: SparkSession) -> Any:
    return spark._jsparkSession


def temporary_folder(context: SparkContext) -> str:
    return str(context._temp_dir)


def delete_at_exit(context: SparkContext, folder: str) -> None:
    """The JVM does it, even if we are killed."""
    java = jvm(context)
    java.org.apache.spark.util.ShutdownHookManager.registerShutdownDeleteDir(java.java.io.File(folder))


def set_on_application(context: SparkContext, key: str, value: str) -> None:
    context._jsc.sc().conf().set(key, value)


def stop_jvm(context: SparkContext) -> None:
    """So that the next context can have other jars."""
    context.stop()
    kind: Any = type(context)
    gateway, kind._gateway, kind._jvm = kind._gateway, None, None
    gateway.shutdown()
    gateway.proc.stdin.close()
    gateway.proc.wait()


def with_own_workers(context: SparkContext) -> SparkContext:
    """The same application. Spark has a pool of Python workers for each environment, so its RDDs get their own."""
    twin = object.__new__(SparkContext)
    # Spark puts every Maven package on Python's path, and a worker would list all their classes.
    archives = [name for name in context._python_includes or () if not name.endswith(".jar")]
    vars(twin).update(vars(context), environment=ENVIRONMENT | context.environment, _python_includes=archives)
    return twin


def partitioned_bytes(addressed: "RDD[tuple[int, bytes]]", slots: int) -> "RDD[bytes]":
    """Each value goes to the partition that it names. `partitionBy` would first hold and copy hundreds of values."""
    context, keyed = addressed.context, addressed.flatMap(lambda pair: (struct.pack("!q", pair[0]), pair[1]))
    vars(keyed)["_bypass_serializer"] = True
    java = jvm(context)
    with SCCallSiteSync(context):  # type: ignore[no-untyped-call]
        pairs = java.PairwiseRDD(keyed._jrdd.rdd()).asJavaPairRDD()
    values = java.PythonRDD.valueOfPair(pairs.partitionBy(java.PythonPartitioner(slots, 0)))
    return RDD(values, context, NoOpSerializer())


def weak_reference(rows: "RDD[Any]") -> Any:
    """To the JVM's RDD, which every plan that reads these rows holds."""
    return jvm(rows.context).java.lang.ref.WeakReference(rows._jrdd.rdd())


def stop_at_exit(context: SparkContext) -> None:
    """Else a cluster's master can see the executors end first, and take the application for failed."""

    def stop() -> None:
        if context._jsc is not None:
            with suppress(Py4JError, OSError):  # The JVM may have died.
                context._jsc.stop()

    atexit.register(stop)


def stage_replies(context: SparkContext, tag: str) -> list[Any]:
    """The stages of the jobs with this tag, as Spark's REST API would give them. It needs no UI or event log."""
    java, spark, gateway = jvm(context), context._jsc.sc(), context._gateway
    spark.listenerBus().waitUntilEmpty()
    tracker, store = spark.statusTracker(), spark.statusStore()
    jobs = [tracker.getJobInfo(job) for job in tracker.getJobIdsForTag(tag)]
    stage_ids = sorted({stage for job in jobs if job.isDefined() for stage in job.get().stageIds()})
    writer = java.org.apache.spark.status.api.v1.JacksonMessageWriter().mapper()
    no_quantiles = gateway.new_array(java.double, 0)  # type: ignore[union-attr]
    replies = (store.stageData(stage, True, java.java.util.ArrayList(), False, no_quantiles) for stage in stage_ids)
    # In a long session, the store forgets skipped stages first, even those of a job that has just run.
    return [json.loads(writer.writeValueAsString(each)) for each in replies if not each.isEmpty()]


def slots_by_executor(context: SparkContext) -> list[int]:
    return [each.maxTasks() for each in items(context._jsc.sc().statusStore().executorList(True))]


def arrow_batches(frame: DataFrame, rows_at_once: int) -> "RDD[bytes]":
    """`mapInArrow` would measure its batch after every row, and pass the results to a second Python process."""
    packer = java_session(frame.sparkSession).newSession()  # The frame's own session must not get these settings.
    packer.conf().set("spark.sql.execution.arrow.maxRecordsPerBatch", str(rows_at_once))
    packer.conf().set("spark.sql.execution.arrow.useLargeVarTypes", "false")
    batches = _handed_to(packer, frame._jdf).toArrowBatchRdd().toJavaRDD()
    return RDD(batches, with_own_workers(frame.sparkSession.sparkContext), NoOpSerializer())


def copy_of(spark: SparkSession) -> SparkSession:
    """Unlike `newSession`, it has the session's settings, catalogs and functions."""
    before = SparkSession._instantiatedSession, SparkSession._activeSession
    with _active(java_session(spark)):
        copy = SparkSession(spark.sparkContext, java_session(spark).cloneSession())
    SparkSession._instantiatedSession, SparkSession._activeSession = before
    return copy


def moved(frame: DataFrame, spark: SparkSession) -> DataFrame:
    """The same query, to be planned under another session's settings."""
    return DataFrame(_dataset(spark, frame._jdf.queryExecution().analyzed()), spark)


def computed_for(frame: DataFrame, spark: SparkSession) -> DataFrame:
    """The rows, planned in the frame's own session, for use in another."""
    return DataFrame(_handed_to(java_session(spark), frame._jdf), spark)


def physical_plan(frame: DataFrame) -> str:
    with _active(java_session(frame.sparkSession)):
        return str(frame._jdf.queryExecution().sparkPlan().toString())


def _handed_to(session: Any, dataset: Any, schema: Any = None) -> Any:
    with _active(dataset.sparkSession()):
        return session.internalCreateDataFrame(dataset.queryExecution().toRdd(), schema or dataset.schema(), False)


def make_active(spark: SparkSession) -> None:
    """Catalogs and connectors take their settings from the thread's active session."""
    java_class("org.apache.spark.sql.SparkSession").setActiveSession(java_session(spark))


def catalog_plugin(spark: SparkSession, name: str) -> Any:
    with _active(session := java_session(spark)):
        return session.sessionState().catalogManager().catalog(name)


@contextmanager
def _active(session: Any) -> Iterator[None]:
    """Sedona, and Spark 3's code generation, read the settings of the thread's active session, whichever that is."""
    sessions = SparkContext._jvm.org.apache.spark.sql.SparkSession  # type: ignore[union-attr]
    before = sessions.getActiveSession()
    sessions.setActiveSession(session)
    try:
        yield
    finally:
        sessions.setActiveSession(before.get()) if before.isDefined() else sessions.clearActiveSession()


def _dataset(spark: SparkSession, plan: Any) -> Any:
    sql = jvm(spark.sparkContext).org.apache.spark.sql
    return (sql.Dataset if spark.version.startswith("3.") else sql.classic.Dataset).ofRows(java_session(spark), plan)


def read_table_object(spark: SparkSession, catalog: str, table: Any, options: Mapping[str, str]) -> DataFrame:
    """For a connector's table that no catalog has. Only Spark 4.1 needs it."""
    java = jvm(spark.sparkContext)
    given = java.org.apache.spark.sql.util.CaseInsensitiveStringMap(dict(options)), _none()
    return DataFrame(_dataset(spark, _relation(spark, catalog, table, *given)), spark)


def append_to_table_object(frame: DataFrame, catalog: str, table: Any) -> None:
    spark = frame.sparkSession
    java, rows = jvm(spark.sparkContext), frame._jdf.queryExecution().analyzed()
    sql, no_options = java.org.apache.spark.sql, java.PythonUtils.toScalaMap({})
    plan = sql.catalyst.plans.logical.AppendData.byName(_relation(spark, catalog, table), rows, no_options)
    with _active(session := java_session(spark)):
        session.sessionState().executePlan(plan, sql.execution.CommandExecutionMode.ALL()).assertCommandExecuted()


def _relation(spark: SparkSession, catalog: str, table: Any, *more: Any) -> Any:
    """The catalog supplies the partition transforms. With an identifier, Spark would load the table again."""
    java, plugin = jvm(spark.sparkContext), catalog_plugin(spark, catalog)
    relations, option = java.org.apache.spark.sql.execution.datasources.v2.DataSourceV2Relation, java.scala.Option
    return relations.create(table, option.apply(plugin), option.empty(), *more)


def java_frame(frame: DataFrame) -> Any:
    return frame._jdf


def java_class(name: str) -> Any:
    return getattr(SparkContext._jvm, name)


def frame_of_plan(spark: SparkSession, plan: Any) -> DataFrame:
    """The plan is not analysed again, which could apply a session's masks twice."""
    plan.setAnalyzed()
    return DataFrame(_dataset(spark, plan), spark)


def frame_of_arrow(spark: SparkSession, batches: "RDD[bytes]", schema_json: str) -> DataFrame:
    """Unlike `mapInArrow`, this needs no second Python process in each task."""
    vars(batches)["_bypass_serializer"] = True
    rows = java_class("org.apache.spark.sql.api.r.SQLUtils")
    return DataFrame(rows.toDataFrame(batches._jrdd, _java_type(schema_json), java_session(spark)), spark)


def retyped(frame: DataFrame, schema_json: str) -> DataFrame:
    """The same bytes under other types, which Spark must store alike."""
    spark = frame.sparkSession
    return DataFrame(_handed_to(java_session(spark), frame._jdf, _java_type(schema_json)), spark)


def computed_once(frame: DataFrame) -> DataFrame:
    """Like `cache`, but no other query sees the rows, and they go when the DataFrame does."""
    level = java_class("org.apache.spark.storage.StorageLevel").MEMORY_AND_DISK_SER()
    relations = getattr(java_class("org.apache.spark.sql.execution.columnar.InMemoryRelation$"), "MODULE$")
    with _active(frame._jdf.sparkSession()):
        return frame_of_plan(frame.sparkSession, relations.apply(level, frame._jdf.queryExecution(), _none()))


def _java_type(text: str) -> Any:
    return java_class("org.apache.spark.sql.types.DataType").fromJson(text)


def _none() -> Any:
    return java_class("scala.Option").empty()


def items(sequence: Any) -> list[Any]:
    """Of a Scala sequence."""
    return [sequence.apply(at) for at in range(sequence.size())]
