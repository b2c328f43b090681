"""Prints, as JSON, how a large stack, a conversion and images scale with the thread count."""

import json
import sys

from fastcollate._bench import catalog, runner
from fastcollate._bench.workload import OURS, Entry
from fastcollate._cli import info
from fastcollate._ranks import rank_cpus

CONTENDERS = {
    "images": [OURS, "torch.stack", "torch.stack(out=reused)"],
    "normalize": [OURS, "stack, convert the batch"],
    "everyday-large-jpeg": [f"{OURS}, no workers"],
}


def main() -> None:
    workloads = {workload.name: workload for workload in catalog.all_workloads()}
    rows = []
    for name, contenders in CONTENDERS.items():
        for threads in (1 << power for power in range(rank_cpus().bit_length())):
            results = runner.measure(workloads[name], list(map(Entry, contenders)), 0.5, threads)
            seconds = {entry.contender: result.seconds for entry, result in results.items()}
            rows.append({"workload": name, "threads": threads, "seconds": seconds})
            print(rows[-1], file=sys.stderr)
    print(json.dumps({"machine": info.facts(), "scaling": rows}, indent=2))


if __name__ == "__main__":
    main()
