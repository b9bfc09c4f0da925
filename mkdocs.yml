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

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false

nav:
  - index.md
  - Swap the loader: [migration.md, forks.md, compatibility.md, libraries.md, sampling.md]
  - Soak my script: [soak.md]
  - Read a log: [reading-the-log.md, supervision.md, troubleshooting.md]
  - Resume: [resuming.md]
  - Scale out: [memory.md, platforms.md, performance.md]
  - Reference: [reference.md, commands.md, log.md, architecture.md, CHANGELOG.md, CONTRIBUTING.md]
