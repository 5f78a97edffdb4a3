"""The common input of every method: a validated, immutable model, dataset and metric.

`prepare_experiment` builds an `Experiment` from the user's arguments. Its `EditBuilder` converts
sites to edits, and `Experiment.run_cells` passes cells of those edits to the engine.
"""
