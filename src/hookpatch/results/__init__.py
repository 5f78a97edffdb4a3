"""Labelled result classes and their serialization."""
