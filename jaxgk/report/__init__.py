"""What jaxgk did to a program, and what that gained."""
