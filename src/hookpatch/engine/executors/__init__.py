"""The executors. `dense` calls the model's `forward`, and `packed` calls its blocks directly."""
