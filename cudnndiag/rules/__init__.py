"""Evidence to findings and fixes, for every operation. Nothing here runs cuDNN."""
