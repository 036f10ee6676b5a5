"""Spark: its settings, and Arrow tables moving through its tasks."""
