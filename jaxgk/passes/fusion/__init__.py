"""The graph-kernel passes."""
