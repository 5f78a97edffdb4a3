from unittest import mock

import pytest
import torch
import transformers
from hypothesis import settings

import hookpatch as hp
from hookpatch.utils import provenance

from support.models import build_model_with_tokenizer, load_pretrained
from support.random_cases import MODELS
from support.zoo import build_tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
transformers.logging.set_verbosity_error()


def pytest_addoption(parser):
    parser.addoption("--update-docs", action="store_true", help="rewrite the generated pages")
    parser.addoption("--seeds", type=int, default=len(MODELS), help="how many random cases to run")


def pytest_generate_tests(metafunc):
    if metafunc.module.__name__.endswith("test_differential"):
        metafunc.parametrize("seed", range(metafunc.config.getoption("--seeds")))


@pytest.fixture(autouse=True)
def seeded():
    """Seed the global random number generator before each test."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def forbid_fallbacks(request):
    """Fail a test in which an optimization failed, even if the test ignores warnings."""
    with mock.patch.object(provenance, "warn", wraps=provenance.warn) as warn:
        yield
    assert bool(warn.call_count) == bool(request.node.get_closest_marker("expects_fallback")), (
        warn.call_args_list
    )


@pytest.fixture(scope="session")
def gpt2():
    return load_pretrained("gpt2")


@pytest.fixture(scope="session")
def text_model(gpt2):
    """A tiny random GPT-2 with the real tokenizer, for text tests that need no trained weights."""
    return hp.wrap(build_tiny_model("gpt2", vocab_size=50257, eos_token_id=50256), gpt2.tokenizer)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as `offline` the tests that use no fixture or helper that downloads files."""
    download_names = {"gpt2", load_pretrained.__name__, build_model_with_tokenizer.__name__}
    for item in items:
        names = {*item.fixturenames, *item.function.__code__.co_names}
        if item.get_closest_marker("expects_fallback"):
            item.add_marker(pytest.mark.filterwarnings("ignore::hookpatch.FallbackWarning"))
        is_marked = any(mark.name in ("slow", "zoo", "examples") for mark in item.iter_markers())
        if not is_marked and not names & download_names:
            item.add_marker("offline")
