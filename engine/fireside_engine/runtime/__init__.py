"""Scheduling, caching and sampling: integers and logits only."""
