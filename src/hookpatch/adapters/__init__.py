"""Infers a model's structure from one traced forward pass, and validates it numerically.

This package names no architecture. Sites are resolved in five steps:

1. `trace` records the data flow of a forward pass.
2. `blocks` finds the residual stream and its branches in that trace.
3. `site_kinds` builds a resolved site for each site kind in each block.
4. `site_validation` tests each resolved site on the model itself.
5. `ModelStructure` returns only the resolved sites that pass validation.
"""
