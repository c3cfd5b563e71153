site_name: flux
site_description: Flux.jl for Python
use_directory_urls: false  # so that site/ can be read without a server

theme:
  name: readthedocs
  highlightjs: false

nav:
  - Contents: index.md
  - Starting:
      - quickstart.md
      - coming-from.md
  - Differentiating:
      - gradients.md
      - loops.md
      - solvers.md
      - numpy.md
  - Building models:
      - models.md
      - layers.md
      - convolution.md
      - sequences.md
      - functions.md
  - Training:
      - training.md
      - optimisers.md
      - saving.md
      - onnx.md
      - pretrained.md
  - Data:
      - data.md
      - images.md
      - tables.md
      - mnist.md
      - datasets.md
  - Speed:
      - compiling.md
      - precision.md
      - devices.md
      - cuda.md
      - distributed.md
      - performance.md
  - Reference:
      - api.md
      - architecture.md
      - extending.md

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/outside_links.py

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            line_length: 80
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
