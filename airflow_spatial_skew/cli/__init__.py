"""The `spatial-skew` command."""
