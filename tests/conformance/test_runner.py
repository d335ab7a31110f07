"""A fixed sample of the node tests, and the runner's own judgement."""

import os
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass

from tests.conformance.__main__ import judge
from tests.conformance.catalogue import all_cases
from tests.conformance.expected import EXPECTED_FAILURES

ONE_IN = 80


def test_a_sample_of_the_node_tests_passes(device):
    sample = [
        case
        for case in all_cases()
        if zlib.crc32(case.name.encode()) % ONE_IN == 0 and not case.is_training and case.name not in EXPECTED_FAILURES
    ]
    assert len(sample) > 10
    failures = {}
    for case in sample:
        try:
            case.check(device)
        except Exception as error:
            failures[case.name] = error
    assert not failures


def test_the_expected_failures_are_few_and_exist():
    assert len(EXPECTED_FAILURES) <= 20
    assert EXPECTED_FAILURES.keys() <= {case.name for case in all_cases()}


@dataclass
class Acting:
    """A case that does what its name says."""

    name: str

    def check(self, device):
        if self.name == "crashes":
            os._exit(7)
        time.sleep(60 if self.name == "hangs" else 0)
        assert self.name != "fails", "wrong values"


def judge_and_exit(names, listed):
    sys.exit(not judge(list(map(Acting, names)), listed, "host", workers=2, timeout=2))


def judged(names, listed=()):
    """In a new process, because the runner forks, which this one's threads would not survive."""
    code = f"from {__name__} import judge_and_exit; judge_and_exit({names}, {listed})"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    return process.returncode, process.stdout


def test_the_runner_outlives_a_crash_and_a_hang():
    code, text = judged(["hangs", "crashes", "fails", "passes"])
    assert code == 1
    for line in ("crashes: the process died with exit code 7", "hangs: no answer", "fails: wrong values", "1 of 4"):
        assert line in text


def test_a_listed_case_must_fail():
    assert judged(["fails", "passes"], ["fails"])[0] == 0
    code, text = judged(["fails", "passes"], ["fails", "passes"])
    assert code == 1
    assert "PASSED passes" in text
