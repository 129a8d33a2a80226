"""Starting, asking and ending the child processes in which cuDNN runs."""
