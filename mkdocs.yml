site_name: SteadyLoader
site_dir: build/site
use_directory_urls: false
exclude_docs: site/
not_in_nav: examples/
hooks: [docs/site/hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - index.md
  - Swap the loader:
      [migration.md, compatibility.md, transforms.md, forks.md, randomness.md, editing.md, libraries.md, sampling.md]
  - Run the soak: [soak.md, soak-checks.md, soak-output.md]
  - Read the watchdog log: [reading-the-log.md, findings.md, log-commands.md, log.md, troubleshooting.md]
  - Run for days: [supervision.md, stalls.md, resuming.md, metrics.md]
  - Scale out: [memory.md, disk.md, tables.md, distributed.md, platforms.md, performance.md]
  - Reference: [reference.md, commands.md, CHANGELOG.md]
  - Change SteadyLoader: [CONTRIBUTING.md, architecture.md]
