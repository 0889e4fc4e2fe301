# For Zensical, which `pixi run site` runs. Any warning, such as a dead link, fails it.
site_name: lance-cuvs
site_description: Build Lance vector indexes on the GPU
docs_dir: dist/pages
site_dir: dist/site
strict: true
use_directory_urls: false
extra_css: [site.css]

nav:
  - Home: index.md
  - Start:
      - install.md
      - upkeep.md
      - schedule.md
  - Guides:
      - choose.md
      - recall.md
      - build.md
      - stores.md
      - scale.md
      - artifacts.md
      - neighbours.md
      - troubleshooting.md
  - Reference:
      - reference.md
      - api.md
      - commands.md
      - performance.md
      - formats.md
      - changelog.md
  - Develop:
      - contributing.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  font: false  # or every page would call a font server
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: false
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            filters:
              - "!^_"
              - "!^(from_model|to_model|from_dict|has_many_partitions|with_text|with_traffic_of)$"
