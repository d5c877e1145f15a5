"""Run every benchmark, each module in a process of its own. `--write` puts the tables into the docs."""

import subprocess
import sys
from pathlib import Path

modules = [path.stem for path in sorted(Path(__file__).parent.glob("[a-z]*.py")) if "\n    run(" in path.read_text()]
failed = [name for name in modules if subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]])]
sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)
