site_name: CGX
site_description: Fast data-parallel PyTorch training on slow links, with quantized gradients

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

# Makes README.md the home page, and gives each linked source file a page.
hooks: [docs/site_hooks.py]
exclude_docs: |
  /site_hooks.py
  __pycache__/
not_in_nav: /source/
watch: [README.md, cgx_py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Importing cgx_py would need torch and a compiler, so only its source is read.
            allow_inspection: false
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - getting-started.md
  - Guides:
      - run.md
      - usage.md
      - tuning.md
      - sharded.md
      - local_sgd.md
      - frameworks.md
      - checkpoints.md
      - hosts.md
      - gpu.md
      - gpu_check.md
      - codebooks.md
      - install.md
      - torch_cgx.md
      - troubleshooting.md
  - Reference:
      - api.md
      - settings.md
      - benchmarks.md
      - format.md
      - design.md
      - development.md
