"""Measurements of speed and accuracy. Run them from the top of the checkout, with `python -m`."""
