"""Speed, memory and quality beside peers. See docs/benchmarks.md."""
