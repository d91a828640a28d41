"""The paper's experiments: data sets, protocols and published figures, as the notebooks call them.

Each chapter of the book has a module of the same name here. They need the ``book`` extra.
"""
