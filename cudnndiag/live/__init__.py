"""The parent's side of a worker: attempts, proving fixes, shrinking and replaying."""
