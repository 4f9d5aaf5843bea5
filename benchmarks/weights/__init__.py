"""Weight sync: bookkeeping, resharding, and many replicas."""
