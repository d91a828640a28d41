"""From the user's step and two batches to readings. Nothing here knows of loaders or plans."""
