"""The fastest executor. Read `metadata` first, then `baseline`, `forward_pass` and `executor`."""
