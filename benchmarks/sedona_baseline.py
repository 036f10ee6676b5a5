"""One SQL query on Spark with Sedona, into the table bench.theirs. Usage: FOLDER QUERY [KEY=VALUE ...]"""

import sys
from pathlib import Path

from airflow_spatial_skew.jobs.context import Job
from airflow_spatial_skew.store.catalog import CatalogSpec, Lake

TUNED = {
    "spark.driver.memory": "12g",
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sedona.join.autoBroadcastJoinThreshold": "-1",
}

if __name__ == "__main__":
    folder, query, *settings = sys.argv[1:]
    properties = {"type": "sql", "uri": f"sqlite:///{folder}/catalog.db", "warehouse": Path(folder).as_uri()}
    conf = TUNED | dict(setting.split("=", 1) for setting in settings)
    jars = {"iceberg", "sedona"} if "ST_" in query else {"iceberg"}
    job = Job(Lake(CatalogSpec(name="lake", properties=properties)), conf=conf, jars=frozenset(jars))
    job.spark.sql(query).writeTo("lake.bench.theirs").createOrReplace()
