"""QtCore signals around the core."""
