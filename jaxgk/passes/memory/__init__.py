"""What saves the memory that fusion cannot: tile loops, checkpoints, and long scans run in segments."""
