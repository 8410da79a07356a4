"""The calls that change an optimizer between steps. Ctrl-C leaves each done or not done."""
