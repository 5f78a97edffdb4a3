"""The loop over a plan's sequences: microbatching, verification, checkpoints and ranks."""
