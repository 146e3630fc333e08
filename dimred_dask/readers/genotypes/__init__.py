"""Readers for genotype files: one module for each format."""
