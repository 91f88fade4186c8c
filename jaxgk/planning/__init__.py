"""From a cluster's equations to a kernel's plan."""
