"""SmolLM2, trained with FSDP2 and kept in step on tensor-parallel replicas."""
