"""One-sided transfers: tensorferry beside NIXL, Mooncake and ucxx."""
