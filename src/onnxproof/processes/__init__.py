"""Supervised child processes, so that a segfault or an out-of-memory kill becomes a message."""
