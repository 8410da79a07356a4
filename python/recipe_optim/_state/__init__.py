"""The optimizer's lasting memory. All of it is torch tensors, which the native step works in."""
