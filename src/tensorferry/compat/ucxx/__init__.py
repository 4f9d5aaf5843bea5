"""The ``ucxx`` drop-in."""
