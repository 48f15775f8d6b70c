"""Errors, the task table, the records and supervised processes."""
