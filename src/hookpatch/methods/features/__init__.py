"""Methods that produce bases: validating sparse autoencoders and learning subspaces."""
