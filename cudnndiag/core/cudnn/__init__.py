"""cuDNN's own vocabulary: its statuses, versions, engines and reasons."""
