"""Conversion of user inputs to token ids, positions and answers."""
