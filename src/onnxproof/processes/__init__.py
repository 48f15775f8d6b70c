"""Supervised child processes, so that a segfault, an endless loop or a lack of memory becomes a message."""
