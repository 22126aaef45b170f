"""The core's comparison of calls, for those that the ranks describe in words of their own."""

from collections.abc import Iterable, Mapping

from fusedcomm._core import Fault, compare_claims


def explain_mismatch(call: str, claims: Mapping[int, Iterable[str]], cure: str) -> Fault:
    """Names the first claim on which these job ranks differ, such as "passed root=1"."""
    ranks = sorted(claims)
    texts = (
        "".join(f"{topic}\0{claim}\0{claim}\0" for topic, claim in enumerate(claims[rank]))
        for rank in ranks
    )
    return compare_claims(call, [text.encode(errors="replace") for text in texts], ranks, cure)
