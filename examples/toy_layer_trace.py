"""Two trainings of the branched MLP, each with a known answer for `layer_trace` to find."""

import hookpatch as hp
from hookpatch import toy

x, _ = toy.xor_task(256, seed=1)
for frozen in (False, True):
    print("\nThe main branch frozen at its random start" if frozen else "Trained end to end")
    print(hp.layer_trace(toy.train(freeze_main=frozen), x, toy.corrupt(x)))
