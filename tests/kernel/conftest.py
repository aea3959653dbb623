from tests.core.conftest import job, name, outsider  # noqa: F401
