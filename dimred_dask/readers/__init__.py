"""Readers for input matrices: one module for each format, registered in `registry`."""
