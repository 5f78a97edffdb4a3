"""Metrics. A `Metric` specifies a score, and binding it to a dataset produces a `Scorer`."""
