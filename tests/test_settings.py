"""Catalog properties as Spark's settings, and back."""

import json
import sys

import pytest

from airflow_spatial_skew.errors import BadInput
from airflow_spatial_skew.operators.base import open_lake
from airflow_spatial_skew.runtime.launch import choose_master, launch_settings
from airflow_spatial_skew.tables.catalog import CatalogSpec
from airflow_spatial_skew.tables.spark_catalog import catalog_from_spark, catalog_settings

SQL = {"uri": "postgresql+psycopg://me:p%40ssword@db/lake", "warehouse": "s3://lake", "s3.endpoint": "http://store"}
REST = {"uri": "https://rest", "warehouse": "by_name"}
KEYS = {"client.access-key-id": "who", "client.secret-access-key": "hush"}
BASIC = {"type": "basic", "basic": {"username": "me", "password": "nested-secret"}}


def catalog(properties):
    return CatalogSpec(name="c", properties=properties)


def for_spark(properties):
    settings = catalog_settings(catalog(properties))
    return {key.removeprefix("spark.sql.catalog.c."): value for key, value in settings.items()}


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        (REST, {"header.X-Iceberg-Access-Delegation": "vended-credentials"}),
        (REST | KEYS, {"s3.access-key-id": "who", "s3.secret-access-key": "hush"}),
        (REST | KEYS | {"rest.sigv4-enabled": True}, {"rest.auth.type": "sigv4", "rest.access-key-id": "who"}),
        (REST | {"auth": BASIC}, {"rest.auth.type": "basic", "rest.auth.basic.password": "nested-secret"}),
        (
            REST | {"auth": {"type": "oauth2", "oauth2": {"client_id": "a", "client_secret": "b", "token_url": "u"}}},
            {"credential": "a:b", "oauth2-server-uri": "u"},
        ),
        (
            REST | {"s3.role-arn": "arn:role", "s3.region": "eu-west-1"},
            {"client.assume-role.arn": "arn:role", "client.assume-role.region": "eu-west-1"},
        ),
        (
            {"type": "glue", "glue.region": "eu-west-1", "s3.region": "us-east-2"},
            {"client.region": "eu-west-1", "s3.cross-region-access-enabled": "true"},
        ),
        ({"uri": "https://rest", "credential": "id:secret"}, {"type": "rest", "credential": "id:secret"}),
        ({"uri": "thrift://hive:9083"}, {"type": "hive", "uri": "thrift://hive:9083"}),
        ({"type": "glue", "glue.region": "eu-west-1"}, {"type": "glue", "client.region": "eu-west-1"}),
        (SQL, {"uri": "jdbc:postgresql://db:5432/lake", "jdbc.password": "p@ssword", "s3.path-style-access": "true"}),
    ],
)
def test_each_kind_of_catalog_is_translated(properties, expected):
    found = for_spark(properties)
    assert expected.items() <= found.items()
    back = catalog_from_spark("c", {key: value for key, value in found.items() if not key.startswith("spark")})
    assert ({"rest.auth.type": "oauth2"} | for_spark(back.properties)).items() >= found.items()


@pytest.mark.parametrize("properties", [{"type": "dynamodb"}, {"type": "sql", "uri": "mysql://db/lake"}])
def test_other_catalogs_are_refused(properties):
    with pytest.raises(BadInput, match="Spark cannot be set up"):
        catalog_settings(catalog(properties))


def test_jars_follow_the_spark_version_and_can_be_left_out():
    def packages(jars, **conf):
        conf = {f"spark.spatial_skew.{key}": value for key, value in conf.items()}
        return launch_settings(catalog(SQL), jars, "yarn", conf).get("spark.jars.packages")

    assert "iceberg-spark-runtime-3.5_2.12" in packages(["iceberg"], sparkVersion="3.5.6")
    assert "sedona" not in packages(["iceberg"])
    assert packages([]) is packages(["iceberg"], packages="") is None


@pytest.mark.parametrize(
    ("master", "message"), [(None, "is remote and no Spark cluster"), ("sc://host", "Spark Connect")]
)
def test_a_remote_catalog_needs_a_real_cluster(master, message):
    with pytest.raises(BadInput, match=message):
        choose_master(catalog(SQL), master, "--master")


@pytest.mark.parametrize(
    ("properties", "key"),
    [
        ({"ssl": {"cabundle": "/ca.pem"}}, "ssl.cabundle"),
        ({"s3.profile-name": "etl"}, "s3.profile-name"),
        ({"auth": {"type": "custom", "impl": "my.Login"}}, "auth"),
        ({"adls.client-secret": "hush"}, "adls.client-secret"),
    ],
)
def test_a_property_that_spark_cannot_be_given_is_refused_unless_the_cluster_matches_it(properties, key):
    with pytest.raises(BadInput, match=f"cannot be given its property {key}"):
        for_spark(REST | properties)
    assert not [name for name in for_spark(REST | properties | {"python-only": key}) if name.startswith(key)]


def test_an_identity_that_only_java_knows_is_refused():
    with pytest.raises(BadInput, match="PyIceberg would act as someone else"):
        catalog_from_spark("c", {"type": "glue", "client.credentials-provider": "com.example.Provider"})


@pytest.mark.parametrize("warehouse", ["by_name", "arn:aws:s3tables:eu-west-1:1:bucket/lake", "s3://lake"])
def test_a_warehouse_that_may_be_in_s3_gets_the_aws_bundle(warehouse):
    settings = launch_settings(catalog(REST | {"warehouse": warehouse}), ["iceberg"], "yarn", {})
    assert "iceberg-aws-bundle" in settings["spark.jars.packages"]


def test_a_spark_without_jars_is_refused_by_name():
    with pytest.raises(BadInput, match=r"no jars for Spark 4\.2"):
        launch_settings(catalog(SQL), ["iceberg"], "yarn", {"spark.spatial_skew.sparkVersion": "4.2.0"})


def test_a_connection_means_what_it_means_to_airflows_own_hook(monkeypatch):
    from airflow.providers.apache.iceberg.hooks import iceberg

    extra = {"warehouse": "by_name", "auth": BASIC, "ssl": {"client": {"cert": "a", "key": "b"}}}
    connection = {"conn_type": "iceberg", "host": "https://rest/", "login": "id", "password": "hush", "extra": extra}
    monkeypatch.setenv("AIRFLOW_CONN_NESTED", json.dumps(connection))
    monkeypatch.setattr(iceberg, "load_catalog", lambda _, **properties: properties)

    spec = open_lake("nested", None).spec

    assert spec.properties == iceberg.IcebergHook("nested").get_conn()
    assert {"nested-secret", "hush"} <= {*spec.secrets}


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyiceberg.catalog.glue", None)
    with pytest.raises(BadInput, match=r"the extra \[glue\]"):
        catalog({"type": "glue"}).open()


def test_only_a_jvm_with_little_to_compute_goes_without_its_optimising_compiler():
    def options(jars, conf):
        return launch_settings(catalog(SQL), jars, "yarn", conf).get("spark.executor.extraJavaOptions")

    assert options([], {"spark.executor.extraJavaOptions": "-Dmine"}) == "-XX:TieredStopAtLevel=1 -Dmine"
    assert options(["iceberg"], {}) == options([], {"spark.io.encryption.enabled": "true"})
    assert "TieredStopAtLevel" not in options(["iceberg"], {})
