"""From what was read in logs and pastes to findings."""
