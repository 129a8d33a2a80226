"""Text to lines without the marks that terminals, launchers and loggers put on them."""
