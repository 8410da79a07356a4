"""Hands a framework's loss scaling and clipping over to the recipe. Each module imports only its own framework."""
