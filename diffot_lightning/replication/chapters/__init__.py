"""One module for each notebook, under its name: what it runs, and its claims."""
