"""Readers of the real data sets, and the stand-ins that need no files."""
