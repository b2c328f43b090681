"""Gives each example a page in the site. In the repository, the manual links to the file itself."""

import re
from pathlib import Path

from mkdocs.structure.files import File

EXAMPLES = Path(__file__).parents[1] / "examples"


def on_files(files, config):
    for path in sorted(EXAMPLES.glob("*.py")):
        page = f"# {path.name}\n\n```python\n{path.read_text('utf-8')}```\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=page))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)
