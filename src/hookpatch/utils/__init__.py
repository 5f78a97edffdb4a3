"""General utilities that do not depend on hookpatch's model adapters or analyses."""
