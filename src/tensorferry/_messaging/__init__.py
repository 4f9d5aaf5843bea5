"""Channels: ordered, tagged messages between two processes."""
