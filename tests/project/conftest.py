from tests.core.conftest import name, outsider  # noqa: F401
