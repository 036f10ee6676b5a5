"""Shapes as arrays: decoding, indexing and exact tests."""
