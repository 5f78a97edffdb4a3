"""Tasks that run on a plan: scoring, gradients, training, recording and generation."""
