site_name: fastcollate
site_description: Faster PyTorch data loading, with the same batches
site_dir: build/site
use_directory_urls: false # so that the built files open without a server
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: examples/
watch: [examples, python]

nav:
  - index.md
  - Guide:
      - optimize: optimize.md
      - Your own __getitem__: your-code.md
      - fastcollate run: run.md
      - collate.md
      - recipes.md
      - datasets.md
      - images.md
      - loader.md
      - resuming.md
      - tuning.md
      - ownership.md
      - frameworks.md
  - api.md
  - benchmarks.md
  - more-benchmarks.md
  - Contributing:
      - architecture.md
      - develop.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]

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
          paths: [python]
          options:
            allow_inspection: false # read the source, so that the build needs no torch or compiler
            docstring_section_style: list
            heading_level: 3
            line_length: 80
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
