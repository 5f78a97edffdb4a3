"""Circuit discovery: `components` finds heads and MLPs; most other modules handle their edges."""
