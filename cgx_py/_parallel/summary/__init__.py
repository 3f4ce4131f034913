"""Tells the user what CGX does to a job: what it compresses and saves, or why it does nothing.

These lines are made in the middle of a step, so nothing here may raise, or wait for another rank.
"""

from .job import (
    explain,
    note_all_reduce,
    note_compression,
    note_rank,
    note_reason,
    report_on,
    watch,
)
from .models import bits_of, savings, title_of
from .output import or_else, say, show
from .reasons import of_silent_model

__all__ = [
    "bits_of",
    "explain",
    "note_all_reduce",
    "note_compression",
    "note_rank",
    "note_reason",
    "of_silent_model",
    "or_else",
    "report_on",
    "savings",
    "say",
    "show",
    "title_of",
    "watch",
]
