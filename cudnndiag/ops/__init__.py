"""One folder for each operation. `ops/registry.py` lists them, and loads each when it is needed."""
