"""The paper's experiments: data sets, protocols and published figures, as the notebooks call them.

Imports run one way: ``publish``, ``chapters``, ``reports``, ``protocols``, ``datasets``, and then
the modules beside this one. They all need the ``book`` extra.
"""
