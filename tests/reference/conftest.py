import pytest

pytest.register_assert_rewrite("tests.reference.support")


@pytest.fixture
def draw(request):
    from .support import Draw

    return Draw(getattr(request, "param", 0))
