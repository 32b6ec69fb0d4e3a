"""Our figures laid out beside the paper's."""

from collections.abc import Mapping, Sequence

from ictlens.core.tables import Table
from ictlens.evaluation.results import Results, Row, cell
from ictlens.workflows.reproduction import paper


def _pope_cell(row: Row | None) -> str:
    if row is None:
        return ""
    parsed = f" ({row['parsed']:.0%} parsed)" if row["parsed"] < 0.995 else ""
    return f"{cell(row, 'accuracy')} / {cell(row, 'f1')}{parsed}"


def pope_tables(title: str, results: Mapping[str, Results]) -> list[Table]:
    """A table per benchmark, with a column per protocol in `results` and per model that the paper ran on it."""
    published = paper.pope()
    rows = {(protocol, row["benchmark"], row["method"]): row for protocol, each in results.items() for row in each.rows}
    tables = []
    for benchmark in dict.fromkeys(key[1] for key in rows):
        models = paper.MODELS if any(key[1] == benchmark for key in published) else ()
        cells = [
            [
                method,
                *(_pope_cell(rows.get((protocol, benchmark, method))) for protocol in results),
                *(published.get((model, benchmark, method), "") for model in models),
            ]
            for method in dict.fromkeys(key[2] for key in rows if key[1] == benchmark)
        ]
        header = ["method", *results, *(f"published, {model}" for model in models)]
        tables.append(Table(f"{title}, {benchmark}: accuracy / F1", header, cells))
    return tables


def setup_table(results: Results) -> Table:
    """Plain LLaVA's F1 beside the published one."""
    pairs = [(row, paper.PLAIN_LLAVA_F1[row["benchmark"]]) for row in results.rows]
    cells = [
        [row["benchmark"], cell(row, "f1", interval=True), f"{published:.1f}", f"{100 * row['f1'] - published:+.1f}"]
        for row, published in pairs
    ]
    return Table("Set-up check: F1", ["benchmark", "here", "published, LLaVA-1.5-7B", "difference"], cells)


def mme_table(protocol: str, results: Results) -> Table:
    benchmarks = list(dict.fromkeys(row["benchmark"] for row in results.rows))
    cells = [
        [method, *(cell(results.row(method, benchmark), "score") for benchmark in benchmarks)]
        for method in dict.fromkeys(row["method"] for row in results.rows)
    ]
    return Table(
        f"MME, {protocol}: score out of 200",
        ["method", *(name.removeprefix("mme-") for name in benchmarks)],
        cells,
    )


def latency_table(measured: Mapping[str, Sequence[float]], device: str) -> Table:
    def shown(times: Mapping[str, Sequence[float]], method: str) -> list[str]:
        return [f"{ms:.0f} (x{ms / plain:.2f})" for ms, plain in zip(times[method], times["plain"], strict=True)]

    header = [f"{where}, {length} tokens" for where in ("here", "published") for length in paper.LATENCY_TOKENS]
    cells = [[method, *shown(measured, method), *shown(paper.LATENCY_MS, method)] for method in measured]
    return Table(
        f"Table 2: milliseconds per caption, here on {device}; published for LLaVA-1.5 on an H800",
        ["method", *header],
        cells,
    )
