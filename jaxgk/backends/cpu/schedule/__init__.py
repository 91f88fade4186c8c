"""How a plan's loops are cut, ordered and unrolled for a processor."""
