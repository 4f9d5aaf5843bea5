"""Executes an application's graph on the host."""
