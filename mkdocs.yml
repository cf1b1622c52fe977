site_name: optcompile
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
not_in_nav: |
  /benchmarks/gpu-*.md
nav:
  - index.md
  - fitting.md
  - noise.md
  - starts.md
  - profiles.md
  - inputs.md
  - solvers.md
  - stopping.md
  - pitfalls.md
  - migrating.md
  - blackbox.md
  - batches.md
  - constraints.md
  - kinks.md
  - sparsity.md
  - roots.md
  - training.md
  - caching.md
  - gpus.md
  - differentiation.md
  - writing-a-solver.md
  - architecture.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/jax-0.12.md
      - benchmarks/jax-0.10.md
  - reference.md
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            filters: ["!^_", "^__call__$", "!^(tree_|assemble$|deferred$)"]
            merge_init_into_class: true
