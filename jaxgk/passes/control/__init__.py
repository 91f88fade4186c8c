"""Passes that work across the boundaries of loops and branches."""
