"""Regions, tickets and one-sided transfers."""
