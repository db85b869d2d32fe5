import pytest


@pytest.fixture(autouse=True, scope="session")
def private_engine_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXOPT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
