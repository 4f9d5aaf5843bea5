"""Whether cost grows faster than the work, up to ten times the usual size."""
