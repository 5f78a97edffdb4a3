"""`HookManager`: reads and edits activations while the user's code runs the model."""
