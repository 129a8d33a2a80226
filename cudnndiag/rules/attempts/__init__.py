"""From the attempts at one operation to its findings."""
