"""From what the user passed to a batch that is shaped like the source's."""
