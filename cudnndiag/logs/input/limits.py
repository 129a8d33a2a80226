"""How much input is read. Each limit is far above real use, and input past it is refused at once."""

LONGEST_LINE = 1 << 23  # characters; cuDNN's longest, a graph as JSON, has some thousands
MOST_COMPRESSIONS = 5  # archives and compressions, one inside the other
MOST_LAYERS = 5  # JSON entries or escaped strings, one inside the other
LONGEST_DOCUMENT = 1 << 27  # characters of a notebook or a JSON array; a longer one is read line by line
MOST_WRITERS = 2048  # that are kept apart in one file
MOST_OPERATIONS = 50_000  # distinct ones, each pass counting as one
MOST_FAILURES = 5_000  # distinct ones
