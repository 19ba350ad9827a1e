"""python -m benchmarks.hardware [--part NAME]... [--json FILE]"""

import sys

from benchmarks.hardware import needs

if __name__ == "__main__":
    if lack := needs.lack():
        print(f"hardware benchmark: {lack}", file=sys.stderr)
        sys.exit(2)

    from benchmarks.hardware.command import main

    sys.exit(main())
