site_name: maskwise
site_dir: build/site
strict: true
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - tutorial.md
  - recipes.md
  - Manual:
      - masks.md
      - pytorch.md
      - transformers.md
      - sharing.md
      - encoder.md
      - bettertransformer.md
      - jax.md
      - other-libraries.md
      - distributed.md
      - cpp.md
      - cuda.md
      - platforms.md
      - performance.md
      - architecture.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # Docstrings describe like arguments together, as in "q, k, v".
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            filters: ["!^_"]
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            merge_init_into_class: true
