"""A first run: sample data, and a DAG that joins it badly and then well."""
