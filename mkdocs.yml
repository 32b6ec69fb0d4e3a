site_name: ictlens
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Look inside: [explorer.md, hooks.md, prompts.md, vision.md, transformerlens.md, causal.md, probes.md, pictures.md, exploring.md, comparing.md]
  - Steer: [shifts.md, adding-a-method.md, method.md, plus.md, look-again.md]
  - Score: [benchmarks.md, scoring.md, pages.md, cli.md]
  - Look up: [models.md, memory.md, provenance.md, files.md, limits.md]
  - Measured: [results.md, tracing.md, performance.md]
  - Build: [architecture.md, adding-a-family.md, contributing.md]
  - api.md
exclude_docs: "*.py\n__pycache__/"
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_doctests.py]
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            inherited_members: true
            show_bases: false
            separate_signature: true
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
