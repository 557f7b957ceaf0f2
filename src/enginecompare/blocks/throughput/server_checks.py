"""Checks of what a server did to Block T's prompts and replies."""

from enginecompare.blocks.throughput.receipt import GridReceipt, GridRequest
from enginecompare.blocks.throughput.request_checks import named_cells
from enginecompare.client.findings import TIMED, reply_server_findings
from enginecompare.stats.finding import Finding, Findings, Subject

# Another tokenizer or template changes a count too, but not by as much. Without a tokenizer, a length is rough.
_CUT_SHARE = 0.8
_CUT_SHARE_OF_ROUGH = 0.5
_SAME_COUNT = 0.02
_LONGER = 1.2


def server_findings(label: str, receipt: GridReceipt) -> Findings:
    requests = [request for batch in receipt.measured for request in batch.requests if not request.failed]
    yield from reply_server_findings(label, receipt, requests)
    yield from _cut_prompts(label, receipt)


def _cut_prompts(label: str, receipt: GridReceipt) -> Findings:
    counts = [
        (batch.cell, request, count)
        for batch in receipt.measured
        for request in batch.requests
        if not request.failed and (count := request.reported("prompt_tokens"))
    ]
    longest: dict[int, int] = {}
    for cell, _, count in counts:
        longest[cell.length] = max(count, longest.get(cell.length, 0))

    def is_cut(length: int, request: GridRequest, count: int) -> bool:
        if request.expected_prompt_tokens:
            return count < _CUT_SHARE * request.expected_prompt_tokens
        stopped_growing = any(
            length > _LONGER * shorter and abs(count - its) <= _SAME_COUNT * its for shorter, its in longest.items()
        )
        return stopped_growing or count < _CUT_SHARE_OF_ROUGH * length

    if cut := [(cell, count) for cell, request, count in counts if is_cut(cell.length, request, count)]:
        cell, count = max(cut, key=lambda entry: entry[0].length)
        text = (
            f"{label} counted {count:,} tokens in a prompt of {cell.length:,}, so it seems to cut long prompts"
            f" ({named_cells(cell for cell, _ in cut)}). Those rows show shorter prompts than their labels say. Raise"
            " the server's context size, and measure again."
        )
        numbers: dict[str, float] = {"requests": len(cut), "reported": count, "length": cell.length}
        yield Finding("t-cut-prompts", Subject.arm("t", label), "objection", text, numbers, metrics=TIMED)
