site_name: cfg-core
site_dir: build/site
use_directory_urls: false # The site then also opens from disk.

# The theme would contact outside hosts for web fonts, a `repo_url`, Mermaid diagrams and its `offline` plugin.
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
extra:
  generator: false

extra_css: [site.css]
hooks: [tools/mkdocs_hooks.py]
markdown_extensions:
  - pymdownx.arithmatex: {generic: true, inline_syntax: [dollar], block_syntax: [dollar]}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - tutorial.md
  - How-to guides:
      - guides/data.md
      - guides/training.md
      - guides/existing-model.md
      - guides/conditions.md
      - guides/extending.md
      - guides/searching.md
      - guides/score-tables.md
      - guides/report.md
      - guides/distill-and-export.md
      - guides/python.md
      - guides/monitor.md
      - guides/cluster.md
  - Explanation:
      - explanation/guidance.md
      - explanation/methods.md
      - explanation/metrics.md
      - explanation/statistics.md
      - explanation/distillation.md
  - Reference:
      - reference/config.md
      - reference/commands.md
      - reference/python.md
      - reference/data-formats.md
      - reference/user-code.md
      - reference/output.md
      - reference/glossary.md
  - Project:
      - validation.md
      - performance.md
      - developing.md
      - CHANGELOG.md
