"""Moves on a GPU are all or nothing too."""

import pytest
import torch

from tests.cuda import gpu
from tests.hand_off.test_failed_moves import awkward_tree, check_failures

pytestmark = [pytest.mark.gpu, gpu.needs_two]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("target", "copy"), [("torch", None), ("jax", None), ("jax", True)])
def test_failure_at_any_step_loses_no_value(target, copy, every_nth_step):
    def make_tree():
        return awkward_tree([gpu.device(0), gpu.device(1)], lambda x: torch.from_numpy(x).cuda())

    check_failures(make_tree, target, copy, 4 * every_nth_step - 3)
