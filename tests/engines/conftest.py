import pytest

from tests.support.servers import Cluster


@pytest.fixture(scope="package")
def cluster(request):
    """One Ray cluster for all. Its logs are kept if a test has failed."""
    cluster = Cluster().__enter__()
    yield cluster
    cluster.__exit__(AssertionError if request.session.testsfailed else None)
