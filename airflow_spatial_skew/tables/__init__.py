"""Users' Iceberg tables as Arrow, without a JVM."""
