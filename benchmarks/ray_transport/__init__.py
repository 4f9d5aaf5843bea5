"""Ray's ways of moving tensors between actors, beside tensorferry's."""
