import pytest

from mindspeed_ext.patches import release
from tests.docs.tables import pages


@pytest.mark.skipif(not release.at_least("0.21"), reason="the pages show the newest stack")
def test_the_generated_pages_are_current():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale: run `make docs`"
