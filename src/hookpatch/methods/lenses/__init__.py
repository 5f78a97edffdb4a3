"""Methods that inspect activations: Patchscopes, the logit lens, attention and top examples."""
