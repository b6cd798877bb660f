"""Bring a target's file that was written for release 0.1.0 up to date, as it is read."""

from typing import Any

RETIRED = (
    "library_tile_us",
    "library_split_us",
    "library_gb_per_s_per_multiprocessor",
    "library_ramp_share",
    "library_tail_share",
)
"""Constants of the library's tiles, which are no longer modelled. They are ignored."""

_PLAIN_LIBRARY = {
    "library_loop_us": 0.0,
    "library_split_k": 1.0,
    "library_short_share": 1.0,
    "library_long_share": 1.0,
    "library_settle_us": 1.0,
    "library_ending_k": 0.0,
    "library_overlap_order": 2.0,
    "library_unaligned_memory_share": 0.0,
    "table_slowdown": 1.0,
    "table_library_start_us": 0.0,
}
"""Values under which the newer terms do nothing, so that the file's own rates keep their meaning."""

_GUESSES = {
    "streaming_speed_share": 1.0,
    "pointers_speed_share": 0.9,
    "ring_speed_share": 1.0,
    "tma_speed_share": 0.95,
    "library_lead_share": 0.15,
}
"""For a file that has no other target to borrow them from."""


def migrated(table: dict[str, Any]) -> dict[str, Any]:
    """A file is known to be old by a retired constant. One that has none needs no change."""
    sections = {name: table[name] for name in ("rates", "fitted") if isinstance(table.get(name), dict)}
    stated = {key for section in sections.values() for key in section}
    if stated.isdisjoint(RETIRED):
        return table
    kept = {
        name: {key: value for key, value in section.items() if key not in RETIRED}
        for name, section in sections.items()
    }
    added = _PLAIN_LIBRARY if "library_start_us" in stated else {}
    if "borrows" not in table:
        added = added | _GUESSES
    return table | kept | {"rates": added | kept.get("rates", {})}
