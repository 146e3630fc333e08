"""Readers for delimited text: expression tables and sample sheets."""
