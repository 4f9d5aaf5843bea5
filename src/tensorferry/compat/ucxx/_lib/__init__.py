"""The parts of ucxx's private low-level package that its clients import."""
