"""Checkpoints in S3. botocore finds credentials, signs, and makes all requests but reads."""
