"""Requests, results and rules, free of I/O."""
