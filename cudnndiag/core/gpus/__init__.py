"""What is known of GPUs without asking one: their names, memory and descriptions."""
