"""The parity cases hold through the front end, on one process and on two."""

from collections import Counter
from dataclasses import replace

import parity
import pytest
from ranks import harness, replay


def test_the_front_end_expresses_all_cases_but_those_of_what_it_lacks():
    obstacles = Counter(case.obstacle() for case in parity.ALL_CASES if case.obstacle())
    assert obstacles == {"MoE": 17, "num_experts": 1, "LatentAttention": 3}
    assert len(parity.CASES) == 142
    assert len(parity.TWO_RANK_CASES) == 80


@pytest.mark.parametrize("case", parity.CASES, ids=lambda case: case.name)
def test_one_process(case, device):
    assert parity.misses(case, [parity.run(case, device)], device) == []


@pytest.fixture(scope="module")
def outcomes(torchrun, device_of_two_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    torchrun(replay.__file__, folder, device_of_two_ranks)
    return harness.Outcomes(folder)


@pytest.mark.parametrize("mode", replay.MODES)
@pytest.mark.parametrize("case", parity.TWO_RANK_CASES, ids=lambda case: case.name)
def test_two_ranks(case, mode, outcomes, device_of_two_ranks):
    assert parity.misses(case, outcomes.by_rank((case.name, mode)), device_of_two_ranks) == []


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_result_on_one_rank_is_a_miss(factor):
    [case] = (case for case in parity.CASES if case.name == "layernorm")
    right = parity.run(case, "cpu")
    wrong = right | {"step0.output": replace(right["step0.output"], tensor=factor * right["step0.output"].tensor)}
    [line] = parity.misses(case, [right, wrong], "cpu")
    assert line.startswith("step0.output is off by")
