"""Steer a chat model towards a topic with the difference of two mean activations."""

import hookpatch as hp

model, site = hp.wrap("HuggingFaceTB/SmolLM2-135M-Instruct"), hp.Site("resid_post", 15, pos=-1)
starts = ["I keep thinking about the", "Let me tell you of the", "She wrote a book on the"]
sea, other = (
    hp.capture(model, [f"{start} {noun}" for start in starts for noun in nouns], site).mean(site)
    for nouns in (["ocean", "sea", "waves"], ["office", "road", "chairs"])
)
chat = [{"role": "user", "content": "Suggest something to do this weekend."}]
for strength in (0, 0.5, 1, 2):
    push = strength * (sea - other)
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("resid_post", 15, pos=[-1, hp.GENERATED]), push.add)
        print(f"{strength}: {model.generate(chat, max_new_tokens=30)!r}")
