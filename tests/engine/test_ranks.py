"""Tasks distributed over several processes."""

import socket

import numpy as np
import pytest
import torch.distributed as dist

import hookpatch as hp

from support import long_job
from support.processes import run_two_ranks
from support.zoo import build_tiny_model


@pytest.mark.slow
def test_two_ranks_match_single_process_result(tmp_path):
    run_two_ranks(long_job.__file__, tmp_path)
    for rank in range(2):
        results = dict(np.load(tmp_path / f"{rank}.npz"))
        assert "different models, examples" in str(results.pop("refusal"))
        assert len(results) == 7
        for name, values in results.items():
            kind, count = name.split()
            np.testing.assert_allclose(
                values,
                long_job.run_job(kind, build_tiny_model("llama"), int(count)),
                rtol=1e-3,
                atol=1e-4,
            )


def test_distributed_requires_process_group():
    with pytest.raises(hp.InputError, match="torchrun"):
        long_job.run_job("sweep", build_tiny_model("llama"), distributed=True)


def test_distributed_supports_process_group_with_gpu_only_backend(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    dist.init_process_group("cuda:gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        actual = long_job.run_job("sweep", build_tiny_model("llama"), distributed=True)
    finally:
        dist.destroy_process_group()
    np.testing.assert_allclose(
        actual, long_job.run_job("sweep", build_tiny_model("llama")), atol=1e-4
    )
