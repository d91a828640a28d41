"""Modules written as other libraries teach, on which the callback is tried with no hints."""
