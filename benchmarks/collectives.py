"""How often the ranks talk, and how much they receive, at a step, a sync and a save.

Run it from the repository's root, as `python -m benchmarks.collectives`.
"""

import tempfile

from tests.layouts.traffic import measure
from tests.ranks import run_ranks

SIZES, FAR = (2, 4, 8), 1024


def main():
    for layout in ("ddp", "fsdp"):
        found = {}
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                found[size] = run_ranks(measure, size, folder, layout, timeout=600)
        print(f"\n{layout:<8}{'ranks':>8}{'collectives':>14}{'bytes to rank 0':>18}{'answers':>12}")
        for moment in found[SIZES[0]][0]:
            # The last rank has no children, so it receives only the answers, which all ranks get.
            rows = {n: (*each[0][moment], each[-1][moment][1]) for n, each in found.items()}
            # Sizes are linear in the ranks from 4 on, where rank 0 has both its children.
            rows[FAR] = [
                b + (b - a) * (FAR - 8) // 4 for a, b in zip(rows[4], rows[8], strict=True)
            ]
            for size, (calls, to_main, answers) in rows.items():
                print(f"{moment:<8}{size:>8}{calls:>14}{to_main:>18,}{answers:>12,}")


if __name__ == "__main__":
    main()
