"""Inside torch's distributed wrappers."""
