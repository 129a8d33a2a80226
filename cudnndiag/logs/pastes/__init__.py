"""Error text of frameworks. The formats here are about no particular operation; each operation brings its own."""
