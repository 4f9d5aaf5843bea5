"""Shares of versioned trees of tensors, and the fetches and subscriptions that read them."""
