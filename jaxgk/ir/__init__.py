"""Programs, index rules, loop nests, costs and targets: what passes and back ends share."""
