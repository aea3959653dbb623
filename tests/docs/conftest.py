from tests.core.conftest import outsider  # noqa: F401
