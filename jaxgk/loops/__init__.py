"""The loop IR: expressions, indices, statements and the tree of loops around them."""
