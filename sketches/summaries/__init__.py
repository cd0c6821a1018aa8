"""Summaries of insert-only streams."""

from sketches.summaries.base import Summary
from sketches.summaries.bico import Bico
from sketches.summaries.merge_reduce import MergeReduce
from sketches.summaries.shindler import Shindler

SUMMARIES: dict[str, type[Summary]] = {summary.method: summary for summary in (Bico, Shindler, MergeReduce)}

__all__ = ["SUMMARIES", "Bico", "MergeReduce", "Shindler", "Summary"]
