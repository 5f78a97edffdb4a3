"""The public methods. Each builds a plan for the engine and labels the engine's output."""
