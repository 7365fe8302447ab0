import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


def without_values(text):
    """NumPy does not promise the same random numbers from one release to the next."""
    return re.sub(r"at \(.*ULPs\)", "", text)


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(python, tmp_path, page):
    if "torch" in EXAMPLES[page]:
        pytest.importorskip("torch")
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[page] + "print('reached the end')", "utf-8")
    printed = python(script)
    assert printed.endswith("reached the end\n")
    if page == "testing-tutorial.md":
        shown = re.findall(
            r"```text\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL
        )
        assert without_values(printed) == without_values("".join(shown) + "reached the end\n")
