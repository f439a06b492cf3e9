site_name: splitward
site_description: Fine-tune a language model on someone else's GPU, and know what they can read.
strict: true
use_directory_urls: false  # So that the pages also open from disk.
exclude_docs: scripts/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from a third party. Pygments does the work instead.
extra_css: [style.css]

hooks:
  - docs/scripts/reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false  # A pydantic model's fields are in no signature.
            extensions: [docs/scripts/docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.caret
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.tilde
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - routes.md
  - Concepts:
      - concepts/how-it-works.md
      - concepts/threat-model.md
      - concepts/glossary.md
  - Guides:
      - guides/data.md
      - guides/audit.md
      - guides/verdict.md
      - guides/train.md
      - guides/server.md
      - guides/attestation.md
      - guides/two-servers.md
      - guides/sanitize.md
      - guides/plan.md
      - guides/swarm.md
      - guides/python.md
      - guides/hidden-states.md
      - guides/extend.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/methods.md
      - reference/papers.md
      - reference/data.md
      - reference/training.md
      - reference/openings.md
      - reference/streaming.md
      - reference/deploy.md
      - reference/verdicts.md
      - reference/attacks.md
      - reference/defenses.md
      - reference/sanitize.md
      - reference/detection.md
      - reference/offload.md
      - reference/obfuscation.md
      - reference/metadata.md
      - reference/estimates.md
      - reference/plans.md
      - reference/statement.md
      - reference/attestation.md
      - reference/checking.md
      - reference/retries.md
      - reference/swarm.md
      - reference/trickle.md
      - reference/limits.md
      - reference/environment.md
      - reference/formats.md
      - reference/protocol.md
  - Results:
      - results/index.md
      - results/attacks.md
      - results/defenses.md
      - results/sanitize.md
      - results/stand-ins.md
      - results/offload.md
      - results/obfuscation.md
      - results/metadata.md
      - results/training.md
      - results/streaming.md
      - results/estimates.md
      - results/lengths.md
      - results/families.md
      - results/gpu.md
      - results/checking.md
      - results/attestation.md
      - results/swarm.md
      - results/trickle.md
      - results/timing.md
  - Project:
      - developing.md
