"""`capture`, which collects activations over a dataset, and its result type, `Activations`."""
