"""What is particular to device memory. The conformance suite has the rest."""
