"""What stops an attention, who stops it, and the changes that may mend it."""
