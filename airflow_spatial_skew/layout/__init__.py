"""Adaptive resolution: grids, mappings, and tables that are laid out by them."""
