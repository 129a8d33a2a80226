"""What stops a convolution, and the changes that may mend it. One module for each category."""
