"""Makes a failure as small as it can be."""
