"""What got better or worse since another cuDNN, or since an earlier report."""
