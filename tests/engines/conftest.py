import pytest

from tests.support.servers import Cluster


@pytest.fixture(scope="package")
def cluster(request):
    with Cluster(session=request.session) as cluster:
        yield cluster
