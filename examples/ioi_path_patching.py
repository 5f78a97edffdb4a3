"""Retrace GPT-2's indirect-object circuit (Wang et al. 2022) backwards from the logits."""

import hookpatch as hp

model, pairs = hp.wrap("gpt2"), hp.read_pairs()
metric = hp.logit_diff(pairs.answers, pairs.foils)
repeated = [hp.Span(name, occurrence=1) for name in pairs.foils]
END, SECOND_SUBJECT = {"end": -1}, {"S2": repeated}


def helpful_senders(title, receivers, pos, shown, kept):
    """Print the strongest senders. Noising one that helps lowers the metric."""
    top = hp.path_sweep(
        model, pairs.clean, pairs.corrupted, metric, receivers=receivers, pos=pos, direction="noise"
    ).top(shown)
    print(f"\n{title}\n{top[['name', 'effect']].to_string(index=False)}")
    return top[top["effect"] < 0].head(kept)


def inputs(kind, heads, pos):
    return [hp.Site(kind, row.layer, head=row.head, pos=pos) for row in heads.itertuples()]


movers = helpful_senders("Into the logits: name movers, and negative ones", "logits", END, 7, 3)
queries = inputs("q", movers, -1)
inhibitors = helpful_senders("Into the movers' queries: S-inhibition", queries, END, 6, 4)
values = inputs("v", inhibitors, hp.PerExample(repeated))
helpful_senders("Into those heads' values: induction, duplicates", values, SECOND_SUBJECT, 4, 4)
