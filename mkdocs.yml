site_name: jaxgpu
site_description: CUDA kernels for JAX
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py"

theme: readthedocs

nav:
  - Tour: index.md
  - How to: how-to.md
  - Reference: reference.md
  - Recurrent models:
      - scan.md
      - rnn.md
      - layers.md
      - moving.md
  - Products:
      - existing-models.md
      - precision.md
      - matmul.md
      - conv.md
  - Vision:
      - tokens.md
      - vit.md
  - Running it:
      - api.md
      - gpus.md
      - sharding.md
      - compiling.md
      - limits.md
  - Speed:
      - rnn-performance.md
      - matmul-performance.md
      - model-performance.md
  - Inside:
      - architecture.md
      - loop-compiler.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false, returns_multiple_items: false}
            extensions: [docs/shapes.py]
            filters: ["!^_(?!_call__$)", "!^tree_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
