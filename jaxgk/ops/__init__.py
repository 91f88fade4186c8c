"""What each primitive is and computes."""
