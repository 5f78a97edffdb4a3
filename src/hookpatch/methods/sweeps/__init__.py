"""Methods that patch one cell at a time. Each builds a grid of cells and labels the scores."""
