# The manual as a site: `mkdocs build -f .ci/mkdocs.yml`, or `serve` in place of `build`.
site_name: qhtjax
docs_dir: ../docs
site_dir: ../build/site
use_directory_urls: false # so that the site also opens from a folder
hooks: [site_hooks.py]

# A broken link or anchor, or a page that `nav` leaves out, fails the build.
# `--quiet` turns that off.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # it would come from another host
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            allow_inspection: false # read the source, and import nothing
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            extensions: [site_hooks.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - First steps:
      - models.md
      - filtering.md
      - decisions.md
      - scenarios.md
      - command.md
  - Your data:
      - records.md
      - files.md
      - time-tags.md
      - real-detectors.md
      - readout.md
      - fitting.md
      - diagnostics.md
  - More models:
      - classical.md
      - gaussian.md
      - hybrid.md
      - discrete.md
      - adaptive.md
      - large.md
      - custom.md
  - More tests:
      - bounds.md
      - rare-errors.md
      - sequential.md
      - measuring-time.md
      - many-hypotheses.md
      - quantum-limit.md
  - Estimating states:
      - retrofiltering.md
      - smoothing.md
      - ensembles.md
      - wavefunctions.md
  - Optimising and learning:
      - gradients.md
      - design.md
      - machine-learning.md
      - saving.md
  - Accuracy and speed:
      - solvers.md
      - jax.md
      - scale.md
      - benchmarks.md
  - Reference:
      - api.md
      - equations.md
      - architecture.md
