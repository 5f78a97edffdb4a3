"""Figures and HTML pages, built from plain labelled data."""
