import os

from ray_epd.connectors.device.neighbours import Neighbours


def test_an_engine_sees_the_work_of_others_but_not_its_own_nor_a_dead_ones(tmp_path):
    first, second = (Neighbours(str(tmp_path / "device")) for _ in range(2))
    first.tell("prompts", active=True)
    assert (second.have("prompts"), second.have("streams"), first.have("prompts")) == (True, False, False)
    first.tell("prompts", active=False)
    first.tell("streams", active=True)
    assert (second.have("prompts"), second.have("streams")) == (False, True)
    os.close(first._file)
    assert not second.have("streams")
