"""One folder for each operation. `core/kinds.py` lists them, and `ops/registry.py` loads each when it is needed."""
