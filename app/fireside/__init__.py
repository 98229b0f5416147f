"""Fireside: a desktop app for chatting with local models."""
