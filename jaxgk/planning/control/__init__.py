"""Planning a kernel that holds loops and branches."""
