"""Spark's task metrics, as task records."""
