"""Is a response right? Probe scaling and its rivals, on SciQ (Welbl et al. 2017) and TriviaQA (Joshi et al. 2017)."""

from benchmarks.public.responses.table import markdown

__all__ = ["markdown"]
