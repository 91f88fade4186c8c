"""Programs as graphs of equations."""
