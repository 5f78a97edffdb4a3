"""Sites, edits, and hooks on any `nn.Module`. This package is independent of model architecture.

A user specifies a `Site`. It is resolved to a `ResolvedSite`, which pairs a `HookPoint` (where a
tensor is intercepted) with the layout of that tensor's axes. `Hooks` keeps hook functions attached
to hook points for the duration of one `with` block.
"""
