"""Numerical backends for analyses: precision, quantization, kernels and sharding.

Each module provides temporary patches to a model, and `adapters.arithmetic.analysis_mode` combines
them. Nothing in this package depends on the model's architecture.
"""
