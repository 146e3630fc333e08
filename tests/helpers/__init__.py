"""Test data, reference implementations and local servers that the tests share."""
