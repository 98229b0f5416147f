"""The op protocol on torch."""
