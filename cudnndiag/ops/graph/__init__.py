"""Any graph of the backend API, as plain data: read from a log, and lowered to cuDNN again."""
