"""The compile cache and CmdStan's processes, under the faults that users meet."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
from toy import Toy

import bsem_stan as bs
from bsem_stan.stan import compile_cache, toolchain

pytestmark = pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals and a shell")

DATA = {"y": [1.2, 3.1, 2.2, 5.0, 4.1]}
SCRIPT = f"""
import sys, toy
print("imported", file=sys.stderr, flush=True)
fit = toy.Toy().fit({DATA}, seed=1, engine=sys.argv[1], draws=int(sys.argv[2]), cores=2)
print(fit.draws["mu"].mean())
"""


def start(engine="cmdstan", draws=1000, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | variables
    command = [sys.executable, "-c", SCRIPT, engine, str(draws)]
    return psutil.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def descendants(process, word):
    """Return every descendant, once the command of one holds `word`."""
    children = process.children(recursive=True)
    try:
        return children if any(word in " ".join(c.cmdline()) for c in children) else []
    except psutil.Error:
        return []


def gone(processes):
    try:
        return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)
    except psutil.NoSuchProcess:
        return False


def test_a_killed_compile_then_four_at_once_in_an_awkward_folder(cmdstan, tmp_path):
    home = tmp_path / "my cache 数据"
    variables = {"BSEM_STAN_HOME": str(home), "CMDSTAN": str(cmdstan.toolchain.cmdstan)}
    variables["O"] = "0"  # compiles sooner
    for how in (signal.SIGKILL, signal.SIGINT):
        victim = start(**variables)
        compilers = until(lambda victim=victim: descendants(victim, "model.hpp -"))
        victim.send_signal(how)
        victim.communicate()
        until(lambda compilers=compilers: gone(compilers), seconds=10)

    outputs = [process.communicate() for process in [start(**variables) for _ in range(4)]]
    assert len({float(out) for out, _ in outputs}) == 1, outputs
    assert len(list(home.glob("programs/*/checksum"))) == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_fit_leaves_no_chain_running(cmdstan, how):
    cmdstan.model(Toy().bind(DATA).program.code)
    process = start(draws=1_000_000)
    chains = until(lambda: descendants(process, "method=sample"))
    process.send_signal(how)
    _, errors = process.communicate(timeout=30)
    assert ("KeyboardInterrupt" in errors) == (how == signal.SIGINT)
    until(lambda: gone(chains), seconds=10)


def test_ctrl_c_stops_the_embedded_engine():
    process = start("embedded", draws=1_000_000)
    assert process.stderr.readline() == "imported\n"
    before = process.cpu_times().user
    until(lambda: process.cpu_times().user > before + 0.4)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]


@pytest.fixture
def counted_builds(tmp_path, monkeypatch):
    """A cache of its own, whose compiler only writes a file."""
    built = []

    def compiler(source, *_):
        built.append(source)
        source.with_suffix("").write_bytes(b"binary")
        source.with_suffix("").chmod(0o755)

    monkeypatch.setenv("BSEM_STAN_HOME", str(tmp_path))
    monkeypatch.setattr(compile_cache, "_run_compiler", compiler)
    return built


def test_a_damaged_binary_is_built_again(counted_builds, tmp_path):
    found = toolchain.Toolchain(tmp_path, (2, 39, 0))
    binary = compile_cache.executable("model {}", found)
    compile_cache.executable("model {}", found)
    assert len(counted_builds) == 1
    binary.write_bytes(b"bin")
    assert compile_cache.executable("model {}", found).read_bytes() == b"binary"


def test_a_cache_that_cannot_be_written_is_named(counted_builds, tmp_path):
    (tmp_path / "programs").touch()
    with pytest.raises(bs.EngineError, match="BSEM_STAN_HOME"):
        compile_cache.executable("model {}", toolchain.Toolchain(tmp_path, (2, 39, 0)))


def test_a_read_only_cache_serves_what_it_has_and_names_the_remedy(counted_builds, monkeypatch):
    with tempfile.TemporaryDirectory() as home:
        monkeypatch.setenv("BSEM_STAN_HOME", home)
        found = toolchain.Toolchain(Path(home), (2, 39, 0))
        binary = compile_cache.executable("model {}", found)
        for path in (Path(home), *Path(home).rglob("*")):
            path.chmod(0o555)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            assert compile_cache.executable("model {}", found) == binary
            with pytest.raises(bs.EngineError, match=r"(?s)Permission denied.*BSEM_STAN_HOME"):
                compile_cache.executable("model { }", found)
        finally:
            os.seteuid(user)
    assert len(counted_builds) == 1


def test_without_cmdstan_the_embedded_engine_runs(tmp_path, monkeypatch):
    for name in ("BSEM_STAN_ENGINE", "CMDSTAN"):
        monkeypatch.delenv(name, raising=False)
    for name in ("BSEM_STAN_HOME", "HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    assert Toy().fit(DATA, seed=1).engine == "embedded"
    with pytest.raises(bs.EngineError, match="install-cmdstan"):
        Toy().fit(DATA, engine="cmdstan")


def test_an_export_reruns_with_cmdstan_alone(cmdstan, tmp_path):
    folder = Toy().export(DATA, tmp_path / "an export 模型")
    subprocess.run(
        ["sh", str(folder / "run.sh")],
        env=cmdstan.toolchain.environment() | {"O": "0"},
        check=True,
        capture_output=True,
    )
    draws = pd.concat(pd.read_csv(path, comment="#") for path in folder.glob("draws_*.csv"))
    assert len(draws) == 4000
    assert abs(draws["mu.1"].mean()) < 4 * draws["mu.1"].std() / 1000**0.5
