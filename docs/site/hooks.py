"""Lets the pages stay plain Markdown whose links also work in the repository."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
OUTSIDE_DOCS = {
    "README.md": "index.md",
    **{name: name for name in ("CHANGELOG.md", "CONTRIBUTING.md")},
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    examples = {f"examples/{path.name}": path for path in ROOT.glob("examples/*.py")}
    for name, path in examples.items():
        page = f"# {path.name}\n\n```python\n{path.read_text(encoding='utf-8')}```\n"
        files.append(File.generated(config, f"{name}.md", content=page))
    for source, name in OUTSIDE_DOCS.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = re.sub(r"\]\((?:\.\./)?(examples/\w+\.py)\)", r"](\1.md)", markdown)
    return markdown.replace("](docs/", "](")
