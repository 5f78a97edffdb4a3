"""Sessions for development."""

from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "uv|venv"  # With uv, the sessions share one copy of torch.
nox.options.reuse_venv = "yes"


def run_pytest(session, *arguments, **environment):
    """Tiny models gain nothing from threads, so each core gets a process."""
    spread = "--numprocesses=auto", "--dist=worksteal"
    environment |= {"OMP_NUM_THREADS": "1"}
    session.run("pytest", *spread, *arguments, *session.posargs, env=environment)


@nox.session
def tests(session):
    """Tiny random models for logic, and real ones end to end."""
    session.install("-e", ".[test]")
    run_pytest(session)


@nox.session
def lint(session):
    session.install("ruff>=0.17,<0.18")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session):
    session.install("-e", ".", "mypy>=2.5,<3")
    session.run("mypy")


@nox.session
def examples(session):
    """Run every example, and all the Python in the README and the docs."""
    session.install("-e", ".[test]")
    run_pytest(session, "-m", "examples")


@nox.session
def zoo(session):
    """Compare every causal family with plain hooks. `-- --update-docs` rewrites their table."""
    session.install("-e", ".[test]")
    run_pytest(session, "-m", "", "-k", "each_site_is_right", "--cache-clear")
    session.run("pytest", "-m", "zoo", "-k", "coverage_and_its_table", *session.posargs)


@nox.session
def quantized(session):
    """Run the tests of weights that other libraries have quantized."""
    session.install("-e", ".[test]", "bitsandbytes", "torchao")
    session.run("pytest", "tests/adapters/test_quantized.py", *session.posargs)


@nox.session
def autoencoders(session):
    """Run the tests of other libraries' sparse autoencoders."""
    session.install("-e", ".[test]", "sae-lens", "eai-sparsify")
    run_pytest(session, "tests/methods/features/test_autoencoders.py")


@nox.session
def differential(session):
    """Compare every method with bare hooks on 900 random cases, and run the long forms of tests."""
    session.install("-e", ".[test]")
    run_pytest(session, "tests/test_differential.py", "--seeds=900")
    long_tests = "engine/test_stale_work.py", "test_devices.py", "backends/test_sharding.py"
    run_pytest(session, *(f"tests/{name}" for name in long_tests), EXHAUSTIVE_TESTS="1")


@nox.session
def oldest(session):
    """Run the tests on the oldest dependencies that are declared."""
    declared = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
    floors = [requirement.split(",")[0].replace(">=", "==") for requirement in declared]
    session.install("-e", ".[test]", *floors)
    run_pytest(session)


@nox.session(reuse_venv=False, venv_backend="venv")
@nox.parametrize("source", ["wheel", "git"])
def installed(session, source):
    """Install from a wheel or a git URL, and run the main job outside the checkout."""
    root, scratch = Path.cwd(), Path(session.create_tmp()).resolve()
    if source == "wheel":
        session.run("python", "-m", "pip", "wheel", "--no-deps", "-q", "-w", str(scratch), ".")
    session.install(*scratch.glob("*.whl") if source == "wheel" else [f"git+{root.as_uri()}"])
    with session.chdir(scratch):
        session.run("hookpatch", "sweep", "--layers", "9")
        session.run("hookpatch", "run", "--top-k", "5", "--example-index", "0")


@nox.session
def bench(session):
    """Time hookpatch beside the plain loop and its peers. Arguments choose benchmarks by name."""
    session.install("-e", ".", "transformer-lens==4.5.*", "nnsight==0.8.*")
    session.run("python", "tests/benchmarks", *session.posargs)
