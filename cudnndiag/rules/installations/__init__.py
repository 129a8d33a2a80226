"""What is wrong with an installation, or with its surroundings."""
