"""Trace where GPT-2 recalls a fact: the stream, then windows of MLPs and of attention."""

import hookpatch as hp

model = hp.wrap("gpt2")
fact = "The Space Needle is located in downtown", "Space Needle", " Seattle"
for site, window in (("resid_post", 1), ("mlp_out", 5), ("attn_out", 5)):
    trace = hp.causal_trace(model, *fact, site=site, window=window)
    print(trace.text(3), end="\n\n")
    trace.plot().savefig(f"trace_{site}.png")

prompts = [fact[0], "The Eiffel Tower is in the city of", "Bill Gates is the founder of"]
subjects, answers = [fact[1], "Eiffel Tower", "Bill Gates"], [fact[2], " Paris", " Microsoft"]
hp.causal_trace(model, prompts, subjects, answers).plot().savefig("trace_many.png")
