"""The run's summary: our figures beside the peers', as far as both were timed."""

from collections.abc import Iterator

from benchmarks.gpu.job import Job

_PEERS = ("vLLM", "transformers")  # each in bfloat16 on one device
_FIGURES = {
    "request_throughput": "requests/s",
    "output_throughput": "output tokens/s",
    "total_token_throughput": "total tokens/s",
    **{
        f"{key}_{latency.lower()}_ms": f"{title} {latency}, ms"
        for latency in ("TTFT", "ITL", "TPOT")
        for key, title in (("median", "median"), ("p99", "99th percentile of"))
    },
}


def report(job: Job) -> Iterator[str]:
    results = job.results.read()
    if results.get("xla_alone"):
        yield "The kernels' trials did not finish, so the other parts ran on XLA alone."
    elif kernels := results.get("kernels"):
        chosen = [entry["kernel"] for entry in kernels if entry["tiles"]]
        others = [entry["kernel"] for entry in kernels if not entry["tiles"]]
        yield f"Kernels chosen: {', '.join(chosen) or 'none'}"
        yield f"Left to XLA: {', '.join(others) or 'none'}"
    shares = ["Of the measured limit", *(f"Times {peer}" for peer in _PEERS)]
    yield from _table(["Devices", "Weights", "Work", "Tokens/s", *shares], list(_rates(job)))
    yield from _table(["Work", "Figure", "jaxllama", "vLLM", "Ratio"], list(_throughput(job)))


def _rates(job: Job) -> Iterator[list[str]]:
    rows = job.recorded()
    rates = {(row.engine, row.devices, row.work): row.tokens_per_s for row in rows}
    for row in rows:
        if row.engine == "jaxllama":
            peers = (rates.get((peer, row.devices, row.work)) for peer in _PEERS)
            share = row.share_of_limit
            own = [f"{row.tokens_per_s:.1f}", "" if share is None else f"{share:.0%}"]
            ratios = [_ratio(row.tokens_per_s, peer) for peer in peers]
            yield [str(row.devices), row.weights, row.work, *own, *ratios]


def _throughput(job: Job) -> Iterator[list[str]]:
    entries = job.results.read().get("throughput", [])
    peer = {entry["work"]: entry for entry in entries if entry["engine"] == "vLLM"}
    for entry in entries:
        if entry["engine"] == "jaxllama":
            for key, title in _FIGURES.items():
                pair = entry[key], peer.get(entry["work"], {}).get(key)
                cells = ["" if value is None else f"{value:,.1f}" for value in pair]
                yield [entry["work"], title, *cells, _ratio(*pair)]


def _ratio(ours: float | None, theirs: float | None) -> str:
    return f"{ours / theirs:.2f}" if ours and theirs else ""


def _table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    """In Markdown."""
    if rows:
        yield ""
        yield from (f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
