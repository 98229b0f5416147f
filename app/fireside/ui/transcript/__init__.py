"""The messages of the open chat, on screen."""
