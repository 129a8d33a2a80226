"""Times operations, and looks for faster ways to run them."""
