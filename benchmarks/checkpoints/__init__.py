"""Loading one rank's slices of a checkpoint, and loading from S3."""
