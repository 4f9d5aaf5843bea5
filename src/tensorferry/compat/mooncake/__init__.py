"""The package above the ``mooncake.engine`` drop-in."""
