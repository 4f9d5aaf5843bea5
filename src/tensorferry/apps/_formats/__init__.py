"""Readers and writers of an application's four files."""
