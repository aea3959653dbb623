from tests.core.conftest import job, outsider  # noqa: F401
