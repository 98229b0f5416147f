"""Implementations of the op protocol."""
