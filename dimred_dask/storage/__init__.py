"""Paths and URLs, Zarr and HDF5 arrays, atomic writes and scratch space."""
