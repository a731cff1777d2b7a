import pytest

from tests.support.stand_in_server import stand_in
from tests.unit.app.client.batch.desk import Desk


@pytest.fixture
def desk(tmp_path):
    with stand_in() as server:
        yield Desk(tmp_path, server)
