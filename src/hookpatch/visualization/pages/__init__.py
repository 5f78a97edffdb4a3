"""Interactive HTML pages, as a self-contained file or as notebook output.

Python renders all static content. page.js adds only the content that depends on the selection.
"""
