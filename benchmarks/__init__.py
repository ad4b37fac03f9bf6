"""Speed against other loaders, as ratios within one run. See docs/benchmarks.md."""
