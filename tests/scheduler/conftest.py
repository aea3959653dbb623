import pytest

from tests.scheduler import package
from tests.scheduler.gates import Gates


@pytest.fixture
def gates():
    with Gates() as gates:
        yield gates


@pytest.fixture(scope="session")
def licences(tmp_path_factory):
    return package.install(tmp_path_factory.mktemp("licences"))
