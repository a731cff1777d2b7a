site_name: ray-epd
site_description: Encoder-prefill-decode (EPD) disaggregation for vLLM on Ray Serve
use_directory_urls: false  # so that site/index.html can be read with no web server

theme:
  name: mkdocs  # the other built-in theme does not wrap the text in tables
  navigation_depth: 3
  highlightjs: false  # it would be fetched from a CDN

hooks: [.ci/mkdocs_hooks.py]

# `make docs` is strict, so each warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The tables of pages in README.md and docs/index.md follow this order.
nav:
  - Overview: index.md
  - Start:
      - install.md
      - first-run.md
      - verify.md
      - kubernetes.md
  - Guides:
      - driver.md
      - batch.md
      - scheduling.md
      - tenants.md
      - media.md
      - sessions.md
      - disk-cache.md
      - expert-parallelism.md
      - operating.md
      - updates.md
      - sizing.md
      - autoscale.md
      - gateway.md
  - Reference:
      - configuration.md
      - api.md
      - failures.md
      - benchmarks.md
  - Design:
      - architecture.md
      - caching.md
      - transfers.md
      - simulator.md
      - emulator.md
      - internals.md
