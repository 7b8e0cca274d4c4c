"""Tests of the runner in pages.py, and of its coverage of the pages."""

from pathlib import Path

import pytest

from tests.docs.pages import PageRunner, parse_blocks, read_blocks
from tests.support import REPOSITORY_ROOT

PAGE_PATHS = [REPOSITORY_ROOT / "README.md", REPOSITORY_ROOT / "docs/tutorial.md"]
PAGE_PATHS += sorted(REPOSITORY_ROOT.glob("docs/guides/*.md"))

EXAMPLE_PAGE = """
Save this as `first.csv`:

```csv
a,b
```

## Second

```python
# second.py
## This is not a heading.
open("second.txt", "w").write(open("first.csv").read())
```

```sh
python \\
    second.py  # A comment
```

```text
output
```

## Third

```python
content = open("second.txt").read()
```
"""


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.stem)
def test_page_has_runnable_blocks_and_a_test_module(page_path):
    assert read_blocks(page_path)
    test_path = Path(__file__).with_name(f"test_{page_path.stem.lower().replace('-', '_')}.py")
    assert f'PageRunner("{page_path.relative_to(REPOSITORY_ROOT)}"' in test_path.read_text()


def test_blocks_run_in_order_and_remaining_blocks_run_on_exit(tmp_path):
    Path("page.md").write_text(EXAMPLE_PAGE)

    with PageRunner(tmp_path / "page.md") as page:
        page.run_section("Second")
        assert Path("second.txt").read_text() == "a,b\n"
        assert "content" not in page.variables
    assert page.variables["content"] == "a,b\n"


@pytest.mark.parametrize("language", ["bash", "yaml", ""])
def test_block_of_another_language_requires_file_name(language):
    with pytest.raises(ValueError, match="line 2"):
        parse_blocks(f"Text\n```{language}\nkey: value\n```")


@pytest.mark.parametrize("command", ["kubectl apply", "cfg-core sample missing-directory"])
def test_unknown_or_failing_command_fails_the_page(tmp_path, command):
    Path("page.md").write_text(f"```sh\n{command}\n```")

    with pytest.raises(AssertionError, match=command.split()[-1]), PageRunner(tmp_path / "page.md"):
        pass
