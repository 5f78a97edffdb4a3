"""Watch an answer rise through GPT-2's layers."""

import hookpatch as hp

lens = hp.logit_lens(
    "gpt2", "The capital of France is Paris. The capital of Italy is", tokens=" Rome"
)
print(lens)
print("The rank of ' Rome' by layer:", lens.rank(" Rome").values[0, :, -1].astype(int))
lens.plot().savefig("lens.png")
