"""The nixl and mooncake.engine drop-ins beside their originals."""
