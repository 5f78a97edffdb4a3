"""Continue one model's prediction in another: distilgpt2 into gpt2, gpt2 into gpt2-medium."""

import inspect
import json
import logging
import random
import statistics
import unittest

import hookpatch as hp

# English that every machine has. More text, and more like your own, fits better.
modules = (inspect, json, logging, random, statistics, unittest, logging.Logger, unittest.TestCase)
members = (member for module in modules for _, member in inspect.getmembers(module, callable))
texts = sorted({" ".join((inspect.getdoc(member) or "").split()[:40]) for member in members} - {""})
random.Random(0).shuffle(texts)
held_out = [text for text in texts if len(text) > 150][:10]
fitted = [text for text in texts if text not in held_out]

for names, layer in ((("distilgpt2", "gpt2"), 4), (("gpt2", "gpt2-medium"), 9)):
    source, target = map(hp.wrap, names)
    f = hp.Affine.fit(source, fitted, target_model=target, source_layer=layer, ridge=0.1)
    scope = hp.patchscope(
        source, held_out, "?", source_layer=layer, source_pos=slice(2, 22), f=f, target_model=target
    )
    precision, surprisal = float(scope.precision_at_1.mean()), float(scope.surprisal.mean())
    print(
        f"{scope.model}, layers {[*f.maps]}: precision@1 {precision:.2f}, surprisal {surprisal:.2f}"
    )
