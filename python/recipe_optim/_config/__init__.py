"""Recipes and hyperparameters, between Python's values and the native module's."""
