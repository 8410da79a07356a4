"""What the package needs to know of torch's tensors, modules and callers. Nothing here knows of recipes."""
