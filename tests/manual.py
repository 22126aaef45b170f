"""make manual-check: the manual's commands, as they are written there, in a fresh clone."""

import re
import subprocess

import pytest
import torch

from tests.support.programs import ROOT, run

_COMMAND = (
    r"(?:[A-Z_]+=\S+ )*(?:make|python|torchrun|mpirun|pip install|fusedcomm (?:doctor|status))\b"
)
_SET_UP = "make train"  # first, since it makes the clone's environment
# Commands with a place for the reader's own words, and what runs them with some put in.
_PATTERNS = {
    r"\$JOB": "tests/lightning/private/test_elastic.py",
    r"first-host|HOST:PORT|MIN:MAX": "tests/comm/test_hosts.py and make chaos",
    r"^torchrun \.\.\. ": "tests/test_doctor.py",
    r"^(torchrun --nproc-per-node|mpirun -np) 4$": "tests/api/test_init.py",
    r"git\+URL|\*\.whl": ".ci/install-check",
    r"^make manual-check": "this file",
}


def commands():
    """Those that stand on a line of their own, or between backquotes, in the order of the pages."""
    found = []
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")):
        text = page.read_text().replace("\\\n", "")
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        scripts = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
        found += re.findall(rf"^{_COMMAND}.*", scripts, re.MULTILINE)
        found += re.findall(rf"^    ({_COMMAND}.*)", prose, re.MULTILINE)
        found += re.findall(rf"`({_COMMAND}[^`]*)`", prose)
    words = (command.partition(" #")[0].split() for command in found)
    whole = [" ".join(each) for each in words if len(each) > 1]
    return list(dict.fromkeys([_SET_UP, *whole]))


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder


@pytest.mark.timeout(3 * 3600)
@pytest.mark.parametrize("command", commands(), ids=str)
def test_it_works(clone, command):
    for pattern, elsewhere in _PATTERNS.items():
        if re.search(pattern, command):
            pytest.skip(f"it is run by {elsewhere}")
    if "gpu" in command and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    script = command if command.startswith("make") else f"source .venv/bin/activate && {command}"
    consent = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    own = {"MAKEFLAGS": "", "ARGS": ""}  # or those of `make manual-check` would reach the command
    print(run("bash", "-c", script, cwd=clone, env=consent | own, limit=3 * 3500))
