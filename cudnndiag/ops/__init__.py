"""One folder for each operation. `core/registry.py` lists them, and loads each when it is needed."""
