"""Works out which bytes of a share, a message or a checkpoint go where in a tree of tensors."""
