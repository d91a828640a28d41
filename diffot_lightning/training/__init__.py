"""Alignment during training: the loss, and the callback that adds it to any module."""
