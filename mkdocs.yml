site_name: advsvm
site_description: Declare an adversary in CVXPY, get a certified worst case, and train against it.
use_directory_urls: false

theme:
  name: readthedocs
  highlightjs: false

nav:
  - index.md
  - Start:
      - tutorial.md
      - method.md
      - gallery.md
      - recipes.md
      - rsome.md
  - Worst cases:
      - adversaries.md
      - tables.md
      - sums.md
      - certificates.md
      - derivations.md
      - decisions.md
      - signs.md
      - solvers.md
      - limits.md
  - Learning:
      - estimators.md
      - fairness.md
      - distributed.md
  - Duality:
      - duality.md
      - games.md
  - Benchmarks:
      - benchmarks/training.md
      - benchmarks/custom.md
      - benchmarks/estimators.md
      - benchmarks/uneven-noise.md
      - benchmarks/models.md
      - benchmarks/sweeps.md
      - benchmarks/decisions.md
      - benchmarks/classical.md
      - benchmarks/dask.md
  - Inside:
      - reformulations.md
      - trainers.md
  - reference.md

validation:
  omitted_files: warn
  anchors: warn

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
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
