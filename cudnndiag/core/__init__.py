"""Plain data, and what an operation must provide. Imports nothing from the other packages."""
