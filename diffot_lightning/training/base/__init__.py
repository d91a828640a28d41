"""Nested batches, undoable patches and Lightning's private parts."""
